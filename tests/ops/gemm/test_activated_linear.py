"""A gate-and-up GEMM with its activation has the bits of the two ops."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from kernel_routes import ops, tiles
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.gemm import (
    heuristics,
    runtime,
    sm90_prefill_gemm,
    sm90_prefill_schedules,
    sm90_schedules,
)
from kernel_routes.kernels.gemm.decode_gemm_activated import Block
from kernel_routes.kernels.gemm.sm90_stream_k import Cut
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.ops import activated_linear
from kernel_routes.tiles import Tile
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

HOPPER = tiles.TABLE[90].example
ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
NEEDS_HOPPER = pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90")
APART = {Activation.SILU: ops.silu_and_mul, Activation.GELU_TANH: ops.gelu_tanh_and_mul}
EXACT = {Activation.SILU: silu, Activation.GELU_TANH: lambda x: gelu(x, approximate="tanh")}
SCHEDULES = [s for n in (None, 8) for s in sm90_schedules.candidates(n) if s.splits == 1]


def assert_as_apart(choice, sizes, kind, device, dtype=torch.bfloat16):
    tokens, inner, columns = sizes
    x = gaussian(tokens, columns, dtype=dtype, device=device)
    weight = weight_with_escapes(2 * inner, columns, device=device).to(dtype)
    packed, bias = ops.pack(weight), gaussian(2 * inner, seed=2, dtype=dtype, device=device)
    x, out, wide = inside_nans(x, 8, 8), poisoned(x, inner), poisoned(x, 2 * inner)
    runtime.prepare_activated(0, x, packed, kind, choice)(x, packed, bias, out)
    gemm = heuristics.Gemm(x, [packed], [wide], None)
    runtime.prepare(0, gemm, getattr(choice, "tile", choice))(x, [packed], bias, [wide])
    # Its tiles hold other rows than a bare GEMM's, so stream-K cuts their sums in other places.
    if getattr(choice, "cut", None) not in (Cut.LAST_WAVE, Cut.TWO_WAVES):
        assert_same_bits(out, APART[kind](wide))
    gate, up = exact_linear(x, weight, bias).chunk(2, dim=1)
    assert relative_error(out, EXACT[kind](gate) * up) < 2 * torch.finfo(dtype).eps

    packed.data[:4] = 0  # As an interrupted write leaves it.
    runtime.prepare_activated(0, x, packed, kind, choice)(x, packed, None, out)
    assert out.isnan().all()


@pytest.mark.usefixtures("emulate_on_the_cpu")
@pytest.mark.parametrize(
    ("block", "kind", "dtype"),
    [
        (Block(Tile(1, 8, 3), paired=True), Activation.SILU, torch.bfloat16),
        (Block(Tile(4, 32, 2)), Activation.GELU_TANH, torch.bfloat16),
        pytest.param(Block(Tile(2, 16, 2)), Activation.SILU, torch.float16, marks=pytest.mark.full),
    ],
    ids=["paired", "four row tiles", "FP16"],
)
def test_the_decode_kernel(block, kind, dtype, device):
    if device == "cuda" and not ON_HOPPER:
        pytest.skip("needs sm_90")
    assert_as_apart(block, (block.tile.tokens - 3, 48, 712), kind, device, dtype)


@pytest.mark.gpu
@NEEDS_HOPPER
@pytest.mark.parametrize(
    "schedule",
    SCHEDULES + sm90_schedules.decode_candidates(8),
    ids=lambda s: "x".join(map(str, s)),
)
def test_every_schedule_on_ragged_sizes_and_on_more_tiles_than_blocks(schedule):
    assert_as_apart(schedule, (301, 208, 1536), Activation.GELU_TANH, "cuda", torch.float16)
    for sizes in ((700, 8464, 512), (17, 16, 4096)):
        assert_as_apart(schedule, sizes, Activation.SILU, "cuda")


@pytest.mark.gpu
@NEEDS_HOPPER
@pytest.mark.parametrize(
    "schedule",
    [s for n in (None, 8) for s in sm90_prefill_schedules.candidates(n)],
    ids=lambda s: f"{s.tokens}x{s.segments}-{s.cut.name}",
)
def test_every_prefill_schedule(schedule):
    for sizes in ((301, 208, 1536), (700, 8464, 512), (17, 16, 4096)):
        assert_as_apart(schedule, sizes, Activation.SILU, "cuda")
    if schedule.tokens == 128:
        assert_as_apart(schedule, (301, 208, 1536), Activation.GELU_TANH, "cuda", torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(24576, 4096), (6144, 1024), (1024, 2048)], ids=str)
def test_a_graph_follows_inputs_and_updates_with_the_same_bits_in_any_batch(shape, dtype):
    weight = gaussian(*shape, scale=0.02, device="cuda").to(dtype)
    x, packed = gaussian(1000, shape[1], dtype=dtype, device="cuda"), ops.pack(weight)
    batches = [x[:tokens] for tokens in (1, 8, 9, 17, 33, 130, 600, 1000)]
    plans = [activated_linear.plan(b, (packed,), None, 8, Activation.SILU) for b in batches]
    pairs = list(zip(plans, batches, strict=True))
    replay = capture(lambda: [run(batch, (packed,), None)[0] for run, batch in pairs])
    for turn in range(4):
        x.normal_()
        ops.repack(packed, weight.mul_(2).copy_(weight.roll(turn, 0)), grow=True)
        expected = ops.silu_and_mul(ops.deterministic_linear(x, weight))
        for out in replay():
            assert_same_bits(out, expected[: len(out)])


def choice_for(tokens, shape, segments=None, gpu=HOPPER, **weight):
    x = torch.empty(tokens, shape[1], dtype=torch.bfloat16, device="meta")
    return heuristics.choose_activated(gpu, x, ops.PackedWeight(x, shape, **weight), segments)


def test_which_gemms_take_the_activation(monkeypatch):
    llama = 28672, 4096
    assert choice_for(1, llama).paired
    assert choice_for(16, llama) == choice_for(32, llama) == (32, 8, 1, 8)
    assert choice_for(9000, llama) == sm90_prefill_gemm.Schedule(256)
    assert choice_for(512, llama, 8) == sm90_prefill_gemm.Schedule(128, 8)
    assert choice_for(1, (6144, 1024)) == Block(Tile(2, 8, 2))
    for left in (
        choice_for(8192, llama, 8),
        choice_for(1, (1024, 2048)),
        choice_for(1, (28688, 4096)),
        choice_for(1, llama, gpu=tiles.TABLE[89].example),
        choice_for(1, llama, original=torch.empty(llama, device="meta")),
    ):
        assert left is None
    monkeypatch.setenv("KERNEL_ROUTES_TILE", "16x8x2")
    assert choice_for(1, llama) is choice_for(32, llama) is None


@pytest.mark.parametrize("segments", [None, 8])
@pytest.mark.parametrize(
    "shape", [(28672, 4096), (13824, 1152), (3072, 8192), (256, 2048)], ids=str
)
def test_every_batch_takes_a_kernel_that_was_preloaded(shape, segments):
    weight = ops.PackedWeight(torch.empty(0), shape)
    taken = {
        choice_for(tokens, shape, segments)
        for tokens in (*range(1, 1100), *range(5000, 50000, 104))
    }
    assert taken - {None} <= heuristics.activated_choices(HOPPER, weight, segments).keys()
