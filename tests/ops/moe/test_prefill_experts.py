"""Hopper's kernel for long runs on packed experts has the bits of the decode kernel."""

import pytest
import torch

from kernel_routes.kernels.moe import runtime
from kernel_routes.kernels.moe.expert_operands import Activation, Experts
from kernel_routes.kernels.moe.heuristics import Choice
from kernel_routes.kernels.moe.sm90_prefill_experts import Schedule
from kernel_routes.tiles import Tile
from support.experts import batch_for, exact_experts, packed, weights_for
from support.graphs import capture
from support.tensors import assert_same_bits, gaussian, relative_error

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90"),
]
DECODE = Tile(2, 32, 3, segments=2)


def run(call, how):
    out = torch.full_like(call.x, float("nan"))
    runtime.prepare(0, call, Choice(how, how))(out, call)
    return out


@pytest.mark.parametrize(("hidden", "inner"), [(592, 208), (16, 16)])
def test_runs_of_every_width_and_more_tiles_than_blocks(hidden, inner):
    counts = torch.tensor([0, *range(1, 300, 8), *range(32, 257, 32), 0, 700])
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    ids = torch.stack((ids, torch.full_like(ids, -1)), dim=1).int().cuda()
    x, weights, _ = batch_for(len(ids), hidden, len(counts), 2, "cuda")
    plain = weights_for(len(counts), hidden, inner, "cuda")
    biases = {
        "w13_bias": gaussian(len(counts), 2 * inner, scale=0.1, device="cuda"),
        "w2_bias": gaussian(len(counts), hidden, scale=0.1, device="cuda", dtype=torch.float32),
    }
    held = packed(plain)
    for options in ({}, biases):
        call = Experts(x, *held, weights, ids, **options)
        out = run(call, Schedule())
        assert relative_error(out, exact_experts(x, *plain, weights, ids, **options)) < 2**-8
        assert_same_bits(out, run(call, DECODE))


def test_another_type_and_activation():
    x, weights, ids = batch_for(500, 208, 5, 2, "cuda", skew=1)
    held = packed([weight.half() for weight in weights_for(5, 208, 80, "cuda")])
    call = Experts(x.half(), *held, weights, ids, activation=Activation("gelu_tanh", limit=2.0))
    assert_same_bits(run(call, Schedule()), run(call, DECODE))


def test_a_graph_follows_the_routing_and_the_weights_header():
    x, weights, ids = batch_for(2000, 592, 24, 4, "cuda")
    call = Experts(x, *packed(weights_for(24, 592, 208, "cuda")), weights, ids)
    replay = capture(lambda: run(call, Schedule()))
    for seed in range(1, 5):
        ids.copy_(batch_for(2000, 592, 24, 4, "cuda", seed, skew=seed / 2)[2])
        assert_same_bits(replay(), run(call, DECODE))
    call.w2.data[:4] = 0  # As an interrupted write leaves it.
    assert replay().isnan().all()
    ids.fill_(-1)
    assert not replay().any()
