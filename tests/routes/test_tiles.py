import pytest

from kernel_routes import envs, tiles
from kernel_routes.errors import ConfigError

TURING = tiles.TABLE[75].example
HOPPER = tiles.TABLE[90].example


def forced(text, gpu=HOPPER):
    return {key: str(tile) for key, tile in tiles.examples(gpu, {envs.TILE.name: text}).items()}


@pytest.mark.parametrize("arch", tiles.TABLE)
def test_every_tile_fits_whatever_the_shape(arch):
    gpu = tiles.TABLE[arch].example
    for tokens in (1, 9, 17, 1024):
        chosen = [tiles.for_mix(gpu, tokens, 320, streams) for streams in range(1, 17)]
        chosen += [tiles.for_down(gpu, tokens, columns, early=True) for columns in (8, 10240)]
        chosen += [tiles.for_linear(gpu, tokens, 64 << i, 4096, early=True) for i in range(12)]
        assert max(tile.shared_bytes for tile in chosen) <= gpu.shared_bytes


def test_turing_serves_8_tokens_at_once_and_older_cards_take_less_memory():
    assert {tile.tokens for (_, n), tile in tiles.examples(TURING).items() if n == 8} == {8}
    for kernel in envs.TILED_KERNELS:
        sizes = [
            tiles.examples(tiles.TABLE[a].example)[kernel, 8].shared_bytes for a in (75, 89, 90)
        ]
        assert sizes[0] < sizes[1] <= sizes[2]


def test_the_devices_own_limit_cuts_the_tokens():
    small = tiles.Gpu(75, 40, 48 * 1024)
    assert [tiles.for_mix(gpu, 16, 320, 16).tokens for gpu in (TURING, small)] == [16, 8]


def test_an_architecture_with_no_row_takes_the_nearest_older_one():
    assert [tiles.architecture(arch).example.arch for arch in (72, 87, 103, 121)] == [
        70,
        86,
        100,
        120,
    ]


@pytest.mark.parametrize(
    ("sizes", "block"),
    [((64, 4096, 4096), (64, 4)), ((128, 4096, 12288), (128, 4)), ((256, 1024, 2048), (64, 12))],
)
def test_narrow_blocks_serve_only_a_batch_that_one_of_them_holds(sizes, block):
    schedules = pytest.importorskip("kernel_routes.kernels.gemm.sm90_schedules")
    assert schedules.choose(HOPPER, *sizes, None)[:2] == block


def test_a_bare_tile_holds_everywhere_and_a_named_one_for_its_batches():
    assert set(forced("16x8x2").values()) == {"16x8x2"}
    changed = forced("auto, Down = 32 X 16 x 2, mix=16x8x1").items() - forced("auto").items()
    assert changed == {(("down", 16), "32x16x2"), (("mix", 8), "16x8x1")}
    assert forced("mix=16x8x1 16x8x2")["mix", 8] == "16x8x1"


def test_a_tile_that_cannot_fit_is_an_error_that_gives_the_limit():
    with pytest.raises(ConfigError, match=r"KERNEL_ROUTES_TILE.*needs 96 KiB.*sm_75 is 64 KiB"):
        forced("16x8x4", TURING)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1280", "ROWSxTOKENSxSTAGES"),
        ("20x8x2", "16, 32, 48 or 64 rows"),
        ("16x8x0", "1 to 8 stages"),
        ("dwon=16x8x2", r"Did you mean down\?"),
        ("16x8x2,16x8x3", "contradicts"),
    ],
)
def test_a_bad_tile_is_named(text, message):
    with pytest.raises(ConfigError, match=f"KERNEL_ROUTES_TILE.*{message}"):
        envs.validate({envs.TILE.name: text})
