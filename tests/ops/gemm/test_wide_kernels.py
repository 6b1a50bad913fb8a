"""The kernels for many tokens on GPUs other than Hopper: on any GPU from sm_80, or emulated."""

import pytest
import torch

from kernel_routes import tiles
from kernel_routes.cuda import dry_run
from kernel_routes.kernels.gemm import (
    heuristics,
    runtime,
    sm80_core,
    sm80_packed_gemm,
    sm80_schedules,
)
from kernel_routes.kernels.gemm.sm80_packed_gemm import Schedule
from kernel_routes.kernels.moe import heuristics as moe_heuristics
from kernel_routes.kernels.moe import runtime as moe_runtime
from kernel_routes.kernels.moe.expert_operands import Activation, Experts
from kernel_routes.ops import PackedWeight, deterministic_linear, packed_linear, repack
from kernel_routes.tiles import Tile
from support import gpus, launches
from support.experts import batch_for, exact_experts, packed, weights_for
from support.graphs import capture
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    poisoned,
    relative_error,
    weight_with_escapes,
)

EMULATED = pytest.mark.usefixtures("emulate_on_the_cpu")
SMALL, LARGE = sm80_core.FOR_64_TOKENS, sm80_core.FOR_128_TOKENS
OTHER_GPUS = [row.example for arch, row in tiles.TABLE.items() if arch >= 80 and arch != 90]


def operands(tokens, rows, columns, device, dtype=torch.bfloat16):
    x, bias = gaussian(tokens, columns, seed=1, dtype=dtype), gaussian(rows, seed=2, dtype=dtype)
    weight = weight_with_escapes(rows, columns).to(dtype)
    return inside_nans(x.to(device), 8, 8), weight.to(device), bias.to(device)


def wide(x, weight, schedule, bias=None, fp32=True):
    """Fails on a write past the output's end."""
    room = poisoned(x.new_empty(len(x) + 1, 0), weight.shape[0], fp32)
    sm80_packed_gemm.prepare(0, x, weight, room[:-1], schedule)(x, weight, bias, room[:-1])
    assert room[-1].isnan().all()
    return room[:-1]


def decode(x, weight, bias=None, segments=8):
    return launches.decode(x, [weight], Tile(1, 32, 2, segments=segments), bias, [0])[0]


def schedules(segments, *usual):
    return [
        pytest.param(
            s, id=f"{s.block}, {s.splits} splits", marks=[pytest.mark.full] * (s not in usual)
        )
        for s in sm80_schedules.candidates(segments)
    ]


@pytest.mark.parametrize("schedule", schedules(8, Schedule(SMALL, 4, 8)))
@EMULATED
def test_the_tree_has_the_bits_of_the_decode_kernel(schedule, device):
    """Ragged in every direction, with two stages a segment and the last one short."""
    tokens, rows = (2100, 1180) if device == "cuda" else (schedule.block.tokens + 3, 20)
    x, weight, bias = operands(tokens, rows, 968, device)
    out = wide(x, *packed([weight]), schedule, bias)
    assert relative_error(out, exact_linear(x, weight, bias)) < 1e-5
    assert_same_bits(out, decode(x, weight, bias))


@pytest.mark.parametrize("schedule", schedules(None, Schedule(LARGE, 1, 1)))
@EMULATED
def test_any_order_against_float64(schedule, device):
    """With 8 splits, some have no column. A launch has more than one block each way."""
    x, weight, bias = operands(schedule.block.tokens + 1, 148, 264, device)
    out = wide(x, *packed([weight]), schedule, bias)
    assert relative_error(out, exact_linear(x, weight, bias)) < 1e-5
    assert_same_bits(wide(x, *packed([weight]), schedule, bias, fp32=False), out.to(x.dtype))


@pytest.mark.full
@pytest.mark.parametrize("block", [SMALL, LARGE], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@EMULATED
def test_a_walk_past_one_load_of_the_index_and_patches_that_moved(block, dtype, device):
    x, weight, _ = operands(33, 36, 64 * 35, device, dtype)
    (held,) = packed([weight])
    for values in (weight, weight.tril(1000)):
        assert repack(held, values, grow=True)
        assert_same_bits(wide(x, held, Schedule(block, 1, 1)), decode(x, values, segments=1))
    assert held.extra_nbytes


@pytest.mark.full
@EMULATED
def test_more_blocks_of_tokens_than_a_band(device):
    x, weight, _ = operands(64 * 9 + 5, 132, 64, device)
    out = wide(x, *packed([weight]), Schedule(SMALL, 1, 1))
    assert relative_error(out, exact_linear(x, weight)) < 1e-5


@EMULATED
def test_a_half_written_weight_gives_no_numbers(device):
    x, weight, _ = operands(33, 20, 64, device)
    (held,) = packed([weight])
    held.header.zero_()
    assert wide(x, held, Schedule(LARGE, 1, 1)).isnan().all()


def run_experts(call, how):
    out = torch.full_like(call.x, float("nan"))
    moe_runtime.prepare(0, call, moe_heuristics.Choice(how, how))(out, call)
    return out


@pytest.mark.parametrize(
    ("block", "store", "activation"),
    [
        pytest.param(SMALL, packed, "silu", id="64, packed"),
        pytest.param(LARGE, packed, "gelu", id="128, packed", marks=pytest.mark.full),
        pytest.param(SMALL, list, "gelu_tanh", id="64, plain", marks=pytest.mark.full),
        pytest.param(LARGE, list, "silu_then_clamp", id="128, plain", marks=pytest.mark.full),
    ],
)
@EMULATED
def test_experts_have_the_bits_of_the_kernel_for_few_tokens(block, store, activation, device):
    """Skewed, so that one expert has two runs and the others' end in different slices."""
    hidden, inner, tokens = 272 if block is LARGE or device == "cuda" else 144, 80, block.tokens + 9
    x, weights, ids = batch_for(tokens, hidden, 4, 2, device, skew=2)
    ids[:, 0], ids[-1, 1] = 0, -1
    plain = weights_for(4, hidden, inner, device)
    options = {"w13_bias": plain[0][..., 1], "w2_bias": plain[1][..., 1].float()}
    call = Experts(x, *store(plain), weights, ids, activation=Activation(activation, limit=2.0))
    out = run_experts(call._replace(**options), block)
    exact = exact_experts(x, *plain, weights, ids, activation=activation, limit=2.0, **options)
    assert relative_error(out, exact) < 2**-8
    assert_same_bits(out, run_experts(call._replace(**options), Tile(2, 32, 3, segments=2)))


def choice_for(gpu, tokens, shape, segments=None, *, keeps=False, offset=0):
    x = torch.empty(tokens, shape[1] + offset, dtype=torch.bfloat16, device="meta")[:, offset:]
    weight = PackedWeight(x, shape, x.new_empty(shape) if keeps else None)
    gemm = heuristics.Gemm(x, [weight], [x.new_empty(tokens, shape[0])], segments)
    return heuristics.choose(gpu, gemm)


@pytest.mark.parametrize("gpu", OTHER_GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_which_gemms_take_it(gpu):
    square = 4096, 4096
    assert isinstance(choice_for(gpu, 32, square), Tile)
    assert all(isinstance(choice_for(gpu, n, square), Schedule) for n in (33, 64, 256))
    assert {choice_for(gpu, n, square, 8).segments for n in (33, 64, 256)} == {8}
    assert choice_for(gpu, 64, square, keeps=True) is heuristics.Fallback.KEPT_WEIGHT
    for unfit in (
        choice_for(gpu, 4096, square),
        choice_for(gpu, 64, (4098, 4096)),
        choice_for(gpu, 64, square, offset=1),
        choice_for(gpu, 64, (4096, 11008), 8),  # Its segments end inside tiles.
    ):
        assert unfit is heuristics.Fallback.UNPACK


@pytest.mark.parametrize("segments", [None, 8])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 12288), (72, 4096), (70000, 4096)], ids=str)
def test_every_batch_is_preloaded_and_fits_99_kib(shape, segments, monkeypatch):
    data = torch.empty(PackedWeight.least_nbytes(*shape), dtype=torch.uint8, device="meta")
    with dry_run.on(tiles.TABLE[89].example) as loaded:
        runtime.preload(PackedWeight(data, shape), segments)
        preloaded = set(loaded)
        monkeypatch.setattr(heuristics, "BATCHES", range(33, 800, 5))
        runtime.preload(PackedWeight(data, shape), segments)
    assert loaded == preloaded
    assert "sm80_packed_gemm" in {spec.name for spec in loaded}
    assert max(spec.shared_bytes for spec in loaded) <= 99 << 10


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [80, 89])
@pytest.mark.parametrize("tokens", [64, 200, 700])
def test_a_graph_follows_inputs_and_updates(arch, tokens, monkeypatch):
    x, weight, _ = operands(tokens, 4096, 4096, "cuda")
    gpus.pretend(monkeypatch, tiles.TABLE[arch].example)
    (held,) = packed([weight])
    replay = capture(lambda: (packed_linear(x, held), deterministic_linear(x, held)))
    for turn in range(16):
        x.normal_()
        repack(held, weight.normal_(std=0.02 * 3 ** (turn // 4)), grow=True)
        fastest, fixed = replay()
        assert relative_error(fastest, exact_linear(x, weight)) < 2**-8
        assert_same_bits(fixed[-32:], deterministic_linear(x[-32:], weight))
