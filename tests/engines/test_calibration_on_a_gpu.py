"""Calibration and the self-check with real timings, on a GPU that stands in for an older one."""

import json
import re
import shutil

import pytest
import torch

from engine_harness import agreement, checkpoints, probes
from engine_harness.launch import EngineStoppedError

pytestmark = [pytest.mark.gpu, pytest.mark.full]

PROMPTS = [[5, 17, 230, 9, 41], list(range(1, 100))]
DENSE = checkpoints.QWEN3_8B | {"num_hidden_layers": 1, "vocab_size": 32768}
SPARSE = checkpoints.QWEN3_30B_A3B | {"num_hidden_layers": 1, "vocab_size": 32768}
ROW = re.compile(
    r"(\d+) +[\d.]+ +[\d.]+ +[\d.]+ +(default|unpack|\d+x\d+x\d) *([a-z ]*?) *(?:new|cached)?$"
)
# The GPU's own default for experts may not be an Ampere's.
TRITON = {"vllm": {"moe_backend": "triton"}, "sglang": {"moe_runner_backend": "triton"}}
ONE_ARCH = pytest.mark.parametrize("serve", ["sm_89"], indirect=True)


def write(factory, size):
    folder = checkpoints.write_qwen(factory.mktemp("model"), size, seed=0, device="cuda")
    torch.cuda.empty_cache()
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write(tmp_path_factory, DENSE)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return write(tmp_path_factory, SPARSE)


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    folder = write(tmp_path_factory, checkpoints.QWEN3_8B)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(params=["sm_80", "sm_89"])
def serve(request, start, engine, tmp_path):
    def start_server(model, routes, **variables):
        variables["KERNEL_ROUTES_FORCE_ARCH"] = request.param
        variables["KERNEL_ROUTES_CACHE_DIR"] = str(tmp_path)
        options = TRITON[engine] | {"skip_tokenizer_init": True}
        return start(model, routes, variables, **options)

    return start_server


def run(server):
    return [server.call("log_probabilities", [prompt], 3)[0] for prompt in PROMPTS]


def choices(server):
    """From the table: each row's tokens and tile, and each shape's verdict."""
    return [row.groups() for row in map(ROW.search, server.log.splitlines()) if row]


@pytest.mark.parametrize(
    ("kind", "route"), [("dense", "packed-linear"), ("sparse", "packed-experts")]
)
def test_it_calibrates_frees_the_unpacked_weights_and_repeats_itself(serve, request, kind, route):
    model = request.getfixturevalue(kind)
    runs = []
    tables = []
    with serve(model, "off") as server:
        stock = run(server)
    for timings in ("new", "cached", "cached"):
        with serve(model, "auto") as server:
            runs.append(run(server))
            tables.append(choices(server))
            (report,) = server.call("reports")
            assert set(re.findall(r" (new|cached|unsteady)$", server.log, re.MULTILINE)) == {
                timings
            }
        found = report["routes"][route]
        assert (found["kept"], found["extra_bytes"] < 0) == ({}, True)
        assert min(found["calls"].values()) > 0
        assert report["self_checks"][route] > 0
    assert agreement.compare(stock, runs[0]).mean < 2**-4
    assert runs[0] == runs[1] == runs[2]
    assert tables[0] == tables[1] == tables[2] != []


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_choice_is_within_3_percent_of_the_best_when_timed_again(serve, dense, tmp_path):
    from kernel_routes.autotune.decision import STOCK, best

    starts = []
    for _ in range(3):
        with serve(dense, "auto") as server:
            server.call("reports")
        entries = sorted(tmp_path.glob("calibration-*"))
        times = [json.loads(entry.read_bytes()[32:])["times"] for entry in entries]
        starts.append([timings for of_shape in times for timings in of_shape.values()])
        for entry in entries:
            entry.unlink()
    assert starts[0]
    for first, *later in zip(*starts, strict=True):
        for timings in later:
            assert timings[best(first)] <= 1.03 * min(
                timings[name] for name in timings.keys() - {STOCK}
            )


def test_a_start_of_an_8b_model_keeps_its_budget(serve, qwen3_8b, tmp_path):
    """The first server compiles the kernels that serve, and the second is the baseline."""
    seconds = []
    turn = {"HARNESS_GPU_TURN": str(tmp_path / "turn")}
    unchecked = ("packed-linear", {"KERNEL_ROUTES_SELF_CHECK": "0"})
    calibrated = ("auto,-packed-kv", {})
    for routes, variables in (unchecked, unchecked, calibrated, calibrated):
        with serve(qwen3_8b, routes, **variables, **turn) as server:
            assert server.call("reports")[0]["model"]["served_share"] > 0.95
            seconds.append(float(re.search(probes.LOADED, server.log)[1]))
    _, baseline, first, later = seconds
    assert first - baseline <= 20, seconds
    assert later - baseline <= 3, seconds


@ONE_ARCH
@pytest.mark.parametrize(
    ("fault", "words"), [("slow-linear", "won on no shape"), ("wrong-linear", "self-check failed")]
)
def test_a_slow_kernel_is_dropped_and_a_wrong_one_caught(serve, dense, fault, words):
    with serve(dense, "auto", HARNESS_FAULTS=fault) as server:
        run(server)
        (report,) = server.call("reports")
    assert "packed-linear" not in report["routes"]
    assert words in report["left_out"]["packed-linear"]


@ONE_ARCH
def test_a_wrong_kernel_of_a_named_route_stops_the_server(serve, sparse):
    with serve(sparse, "packed-experts", HARNESS_FAULTS="wrong-experts") as server:
        with pytest.raises(EngineStoppedError):
            server.call("reports")
        assert "The self-check failed" in server.log
