"""Hopper's persistent kernel for packed weights, and how it shares out its tiles."""

import functools
import itertools
from unittest import mock

import pytest
import torch

from kernel_routes import tiles
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import heuristics, sm90_prefill_gemm, sm90_prefill_schedules
from kernel_routes.kernels.gemm.sm90_prefill_gemm import Schedule
from kernel_routes.kernels.gemm.sm90_stream_k import Cut, share_out
from kernel_routes.ops import PackedWeight, deterministic_linear, pack
from support.graphs import capture
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    relative_error,
    weight_with_escapes,
)

HOPPER = tiles.TABLE[90].example
ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
NEEDS_HOPPER = pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90")
SHAPES = [(6144, 4096), (2560, 9728), (34816, 5120), (151936, 2560), (136, 1024), (132, 1024)]


def each_candidate(segments):
    schedules = sm90_prefill_schedules.candidates(segments)
    return pytest.mark.parametrize("schedule", schedules, ids=lambda s: f"{s.tokens}-{s.cut.name}")


@functools.lru_cache(maxsize=5)
def operands_for(tokens, rows, columns, dtype=torch.bfloat16):
    x = gaussian(tokens, columns, seed=1, dtype=dtype, device="cuda")
    weight = weight_with_escapes(rows, columns, device="cuda").to(dtype)
    return x, weight, gaussian(rows, seed=2, dtype=dtype, device="cuda")


def launch(x, packed, bias, schedule, dtype=None):
    """Rows of NaNs before and after the output must stay as they are."""
    shape = len(x) + 2 * schedule.tokens, packed.shape[0]
    padded = x.new_full(shape, float("nan"), dtype=dtype)
    before, out, after = padded.split([schedule.tokens, len(x), schedule.tokens])
    sm90_prefill_gemm.prepare(0, x, packed, out, schedule)(x, packed, bias, out)
    assert before.isnan().all()
    assert after.isnan().all()
    return out


@pytest.mark.gpu
@NEEDS_HOPPER
@each_candidate(None)
def test_every_schedule_on_ragged_sizes_and_on_more_tiles_than_blocks(schedule):
    for sizes in ((301, 200, 1096), (700, 8456, 584), (1700, 4232, 648), (33, 8, 4160), (90, 8, 8)):
        x, weight, bias = operands_for(*sizes)
        out = launch(inside_nans(x, 8, 8), pack(weight), bias, schedule)
        exact = exact_linear(x, weight, bias)
        assert relative_error(out, exact) <= 1.05 * relative_error(exact.to(out.dtype), exact)


@pytest.mark.gpu
@NEEDS_HOPPER
@each_candidate(8)
def test_a_tree_has_the_bits_of_the_decode_kernel(schedule):
    for sizes in ((150, 2504, 5120), (3 * schedule.tokens - 5, 6408, 1000), (40, 8, 512)):
        x, weight, bias = operands_for(*sizes)
        expected = torch.cat([deterministic_linear(part, weight, bias) for part in x.split(32)])
        assert_same_bits(launch(x, pack(weight), bias, schedule), expected)


@pytest.mark.gpu
@NEEDS_HOPPER
@pytest.mark.parametrize("width", [128, 152])
@pytest.mark.parametrize(
    ("shards", "cut"), [(2, Cut.HALVES), (2, Cut.NONE), (4, Cut.NONE), (8, Cut.NONE)]
)
def test_a_shards_fp32_sums_are_its_subtree(shards, cut, width):
    x, weight, _ = operands_for(301, 264, 4096 // shards, torch.float16)
    expected = torch.cat(
        [deterministic_linear(part, weight, shards=shards) for part in x.split(32)]
    )
    out = launch(x, pack(weight), None, Schedule(width, 8 // shards, cut), torch.float32)
    assert_same_bits(out, expected)


@pytest.mark.gpu
@NEEDS_HOPPER
def test_cut_tiles_repeat_their_bits_in_graphs_that_share_the_gpu():
    """A tile has many pieces, which end in any order while other launches hold the GPU."""
    x, weight, _ = operands_for(300, 1024, 8192)
    packed, schedule = pack(weight), Schedule(160, 1, Cut.LAST_WAVE)
    expected = launch(x, packed, None, schedule)
    fill = sm90_prefill_gemm.prepare(0, x, packed, expected, schedule)

    def many():
        outs = expected.new_full((20, *expected.shape), float("nan"))
        for out in outs:
            fill(x, packed, None, out)
        return outs

    replays = [capture(many) for _ in range(3)]
    streams = [torch.cuda.Stream() for _ in replays]
    for _ in range(5):
        torch.cuda.synchronize()
        results = []
        for stream, replay in zip(streams, replays, strict=True):
            with torch.cuda.stream(stream):
                results.append(replay())
        torch.cuda.synchronize()
        for outs in results:
            assert_same_bits(outs, expected.expand_as(outs))


@pytest.mark.gpu
@NEEDS_HOPPER
@pytest.mark.parametrize("byte", [0, 1, 255])
def test_the_workspace_may_hold_anything(byte):
    x, weight, bias = operands_for(300, 1024, 2048)
    packed, schedule = pack(weight), Schedule(160, 1, Cut.LAST_WAVE)
    expected = launch(x, packed, bias, schedule)
    dirty = mock.Mock(
        side_effect=lambda like: lambda _: [torch.full_like(like, byte, device="cuda")]
    )
    with mock.patch.object(operands, "allocator", dirty):
        assert_same_bits(launch(x, packed, bias, schedule), expected)
    assert dirty.call_args.args[0].numel() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [130, 2600])
def test_bands_of_an_unpacked_weight_fill_their_own_columns(tokens, monkeypatch):
    monkeypatch.setattr(heuristics, "_SCRATCH_BYTES", 300_000)
    x, weight, bias = operands_for(tokens, 520, 640)  # Its segments end inside a stage.
    expected = deterministic_linear(x, weight, bias)
    assert_same_bits(deterministic_linear(x, pack(weight), bias), expected)


@pytest.mark.parametrize("cut", Cut)
def test_the_blocks_have_room_for_every_stage_and_the_workspace_for_every_piece(cut):
    sizes = itertools.product((4, 114, 132), (1, 3, 5, 7), (1, 32, 44, 224), (8, 64, 224))
    for multiprocessors, token_tiles, row_blocks, stages in sizes:
        shares = share_out(multiprocessors, token_tiles, row_blocks, stages, cut)
        teams, rest = divmod(shares.blocks, shares.team)
        assert rest == 0
        assert 0 < shares.blocks <= multiprocessors
        assert shares.whole_tiles >= 0
        assert teams * shares.share >= shares.cut_tiles * stages
        if shares.cut_tiles:
            last_team = (shares.cut_tiles * stages - 1) // shares.share
            assert (shares.cut_tiles + last_team) * shares.team <= shares.places
            assert cut is not Cut.HALVES or 2 * shares.share == stages


def choice_for(tokens, shape, segments):
    x = torch.empty(tokens, shape[1], dtype=torch.bfloat16, device="meta")
    gemm = heuristics.Gemm(x, [PackedWeight(x, shape)], [x.new_empty(tokens, shape[0])], segments)
    return heuristics.choose(HOPPER, gemm)


@pytest.mark.parametrize("segments", [None, 1, 2, 4, 8])
def test_every_batch_takes_a_preloaded_schedule_that_keeps_its_order(segments):
    for shape in SHAPES:
        preloaded = {choice_for(tokens, shape, segments) for tokens in heuristics.BATCHES}
        taken = {
            choice_for(t, shape, segments) for t in (*range(33, 1100, 7), *range(1100, 20000, 211))
        }
        assert taken <= preloaded
        for schedule in taken:
            if isinstance(schedule, Schedule):
                assert schedule.takes(*shape)
                assert schedule.segments == (segments or 1)
                assert segments is None or schedule.cut in (Cut.NONE, Cut.HALVES)


def test_the_fixed_order_fits_its_blocks_to_one_wave():
    assert choice_for(64, (24576, 4096), 8) == (64, 12, 1, 8)
    gates = 64, 4096  # A gated delta net's.
    assert choice_for(256, gates, 8) == choice_for(1, gates, 8)
    assert choice_for(512, gates, 8) != choice_for(1, gates, 8)


def test_a_partial_wave_is_cut_where_that_repays_the_join():
    assert choice_for(512, (28672, 4096), None).cut is not Cut.NONE  # 3.4 waves.
    assert choice_for(1024, (4096, 4096), None) == Schedule(256)  # 128 tiles.


@pytest.mark.parametrize(
    ("schedule", "shape"),
    [
        (Schedule(128), (132, 1024)),
        (Schedule(128, 8), (128, 448)),
        (Schedule(128, 8, Cut.LAST_WAVE), (128, 1024)),
        (Schedule(128, 8, Cut.HALVES), (128, 960)),
        (Schedule(128, 2, Cut.HALVES), (128, 1024)),
    ],
)
def test_a_schedule_that_would_be_wrong_is_refused(schedule, shape):
    x = torch.empty(64, shape[1], dtype=torch.bfloat16, device="meta")
    with pytest.raises(ValueError, match="cannot take a weight of shape"):
        sm90_prefill_gemm.prepare(0, x, PackedWeight(x, shape), x, schedule)
