import pytest

from kernel_routes import envs, tiles
from kernel_routes.cli import main, tune

torch = pytest.importorskip("torch")

from kernel_routes.tools import tuning

TURING = tiles.TABLE[75].example


def tuned(output, clock):
    workload = tuning.Workload(tiles.for_down(TURING, 8, 10240), 1, lambda tile, _: output(tile))
    return tuning.tune(TURING, "down", 8, [workload], lambda _, tile: clock(tile))


def test_the_setting_is_the_fastest_tile_that_fits_and_can_be_pasted():
    found = tuned(lambda _: torch.ones(2), lambda tile: 1 / tile.shared_bytes)
    name, _, value = tune.summarize([found]).splitlines()[-1].partition("=")
    assert (name, value) == (envs.TILE.name, "down=16x8x5")
    assert str(tiles.examples(TURING, {name: value})["down", 8]) == "16x8x5"


def test_a_gain_within_the_noise_gives_no_setting():
    found = tuned(lambda _: torch.ones(2), lambda tile: 100 - tile.stages / 4)
    assert "unset" in tune.summarize([found])


def test_a_tile_with_other_bits_gives_no_setting():
    found = tuned(
        lambda tile: torch.tensor([-0.0 if str(tile) == "32x8x2" else 0.0]), lambda t: 1 / t.rows
    )
    summary = tune.summarize([found])
    assert "DIFFER for 32x8x2" in summary
    assert f"{envs.TILE.name}=" not in summary


def test_it_takes_no_route(capsys):
    assert main(["bench", "packed-linear", "--tune"]) == 2
    assert "covers every kernel" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu_every_tile_agrees(capsys):
    assert main(["bench", "--tune", "--tokens", "8"]) == 0
    assert capsys.readouterr().out.count("agree") == len(envs.TILED_KERNELS)
