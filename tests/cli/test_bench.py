import json

import pytest

from kernel_routes.cli import bench_report, main
from kernel_routes.validate.results import Timing


def timing(case, ours, served=True):
    times = {"stock": 8.0, "ours": ours}
    return Timing(case, 1, served, "stock", "ours", times, times | {"ours": 2 * ours})


def test_the_mean_covers_only_what_the_route_serves():
    summary = bench_report.summarize(
        [timing("a", 4), timing("b", 1), timing("c", 80, served=False)]
    )
    *_, declined, mean = summary.splitlines()
    assert declined.endswith("left to stock")
    assert mean.split() == ["geometric", "mean", "1", "4.00", "/", "2.00"]


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    bench_report.plot({"route": [timing("a", 4)]}, "title", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_misspelt_route_exits_2(capsys):
    assert main(["bench", "packed-liner"]) == 2
    assert "Did you mean packed-linear?" in capsys.readouterr().err


@pytest.mark.parametrize("route", [[], ["Aux_Gemv"]])
def test_with_no_gpu_it_says_so(route, gpu, capsys):
    pytest.importorskip("torch")
    if gpu:
        pytest.skip("this machine has a GPU")
    assert main(["bench", *route]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_json_holds_every_timed_call(tmp_path):
    path = tmp_path / "bench.json"
    arguments = ["packed-linear", "--shapes", "2048x4096", "--tokens", "1", "--json", str(path)]
    assert main(["bench", *arguments]) == 0
    (result,) = json.loads(path.read_text())["results"]
    assert set(result["chained"]) == set(result["spaced"]) == {"cuBLAS", "packed", "read only"}
