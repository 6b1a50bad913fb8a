"""The experts' fixed order, their router, and the gradients of both."""

import pytest
import torch

from kernel_routes.ops import deterministic_experts, deterministic_routing, fused_experts
from kernel_routes.routes.deterministic_experts.check import in_shards
from support.experts import batch_for, exact_experts, packed, weights_for
from support.graphs import capture
from support.tensors import assert_same_bits, gaussian, inside_nans, relative_error

EXPERTS, HIDDEN, INNER, TOP_K = 24, 48, 16, 10


def operands(device, tokens=4):
    x, weights, ids = batch_for(tokens, HIDDEN, EXPERTS, TOP_K, device)
    return x, *weights_for(EXPERTS, HIDDEN, INNER, device), weights, ids


def test_bits_depend_on_neither_ranks_batch_slots_nor_format(where):
    x, w13, w2, weights, ids = given = operands(where)
    whole = deterministic_experts(*given)
    assert relative_error(whole, exact_experts(*given)) < 2**-8
    for shards in (1, 2, 4, 8):
        assert_same_bits(in_shards(*given, shards), whole)
    assert_same_bits(deterministic_experts(x[3:], w13, w2, weights[3:], ids[3:]), whole[3:])
    assert_same_bits(deterministic_experts(x, *packed((w13, w2)), weights, ids), whole)
    unrounded = deterministic_experts(*given, shards=1)
    flipped = deterministic_experts(x, w13, w2, weights.flip(1), ids.flip(1), shards=1)
    assert_same_bits(flipped, unrounded)


def test_the_order_is_ascending_ids_within_eighths_and_then_a_tree(where):
    """With weights that are powers of two, GEMMs are exact, and only the order is left."""
    x, w13, w2, weights, ids = operands(where)
    weights = (9 * weights.log2()).round().exp2()
    sums = torch.zeros(8, *x.shape, device=where)
    for expert in range(EXPERTS):
        only = torch.full_like(ids[:, :1], expert)
        row = fused_experts(x, w13, w2, torch.ones_like(weights[:, :1]), only)
        sums[expert // 3] += (weights * (ids == expert)).sum(1, keepdim=True) * row
    expected = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + (
        (sums[4] + sums[5]) + (sums[6] + sums[7])
    )
    assert not torch.equal(expected, sum(sums))
    assert_same_bits(deterministic_experts(x, w13, w2, weights, ids, shards=1), expected)


def test_a_map_a_scale_and_slots_with_no_expert(where):
    x, w13, w2, weights, ids = operands(where)
    ids[0], weights[0], ids[1, 2] = -1, float("nan"), -1
    places = torch.arange(EXPERTS, device=where).sub(12).clamp(min=-1)
    given = x, w13[12:], w2[12:], weights, ids, places
    out = deterministic_experts(*given, scale=2.5, shards=2)
    assert not out[0].any()
    assert relative_error(out, exact_experts(*given, scale=2.5)) < 2**-8


@pytest.mark.parametrize("has_map", [False, True])
def test_gradients_are_right_and_repeat(device, has_map):
    *leaves, ids = operands(device, 40)
    ids[ids == 5], ids[3] = -1, -1  # One expert and one token are left with nothing.
    places = torch.arange(EXPERTS, device=device).flip(0).sub(2).clamp(min=-1) if has_map else None
    pull = gaussian(40, HIDDEN, seed=9, device=device)

    def gradients(function, cast):
        inputs = [cast(leaf).requires_grad_() for leaf in leaves]
        out = function(*inputs, ids, places, scale=1.5)
        return torch.autograd.grad(out, inputs, pull.to(out.dtype))

    ours, again = (gradients(deterministic_experts, torch.clone) for _ in range(2))
    for found, same, exact in zip(
        ours, again, gradients(exact_experts, torch.Tensor.double), strict=True
    ):
        assert relative_error(found, exact) < 2**-7
        assert not found[exact == 0].any()
        assert_same_bits(found, same)


def test_autocast_rounds_master_weights(device):
    x, w13, w2, *routing = given = operands(device)
    master = w13.float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        out = deterministic_experts(x.float(), master, w2.float(), *routing)
    assert_same_bits(out.detach(), deterministic_experts(*given))
    assert torch.autograd.grad(out.sum(), master)[0].any()


def test_what_cannot_be_done_is_refused():
    x, w13, w2, weights, ids = operands("cpu")
    with pytest.raises(ValueError, match="1, 2, 4 or 8 shards, not 3"):
        deterministic_experts(x, w13, w2, weights, ids, shards=3)
    with pytest.raises(ValueError, match="up to 32 experts, not 40"):
        deterministic_experts(x, w13, w2, weights.repeat(1, 4), ids.repeat(1, 4))
    with pytest.raises(ValueError, match="Only plain weights"):
        deterministic_experts(x.requires_grad_(), *packed((w13, w2)), weights, ids)
    with pytest.raises(ValueError, match="top_k must be from 1 to 4, not 5"):
        deterministic_routing(torch.zeros(2, 4), 5)
    with pytest.raises(TypeError, match="logits must be"):
        deterministic_routing(torch.zeros(2, 4, dtype=torch.int64), 2)


def exact_routing(logits, top_k, renormalize):
    rows = logits.tolist()
    ids = [sorted(range(len(row)), key=lambda i: (-row[i], i))[:top_k] for row in rows]
    ids = torch.tensor(ids, device=logits.device)
    weights = logits.double().softmax(1).gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids


@pytest.mark.parametrize("renormalize", [True, False])
def test_routing_is_right_in_any_batch_and_ties_go_to_the_lower_expert(where, renormalize):
    logits = gaussian(9, 70, scale=3, device=where)
    logits[0], logits[1], logits[2, :66] = 0, logits[1].round(), -torch.inf
    logits[0, ::2] = -0.0
    weights, ids = deterministic_routing(logits, 8, renormalize)
    expected = exact_routing(logits, 8, renormalize)
    assert ids.tolist() == expected[1].tolist()
    assert relative_error(weights, expected[0]) < 2**-22
    alone = deterministic_routing(inside_nans(logits[4:6], 3, 2), 8, renormalize)
    assert_same_bits(alone[0], weights[4:6])


def test_a_row_of_nans_still_names_experts(where):
    """As a padded row of a CUDA graph may be."""
    logits = torch.full((1, 70), float("nan"), device=where, dtype=torch.bfloat16)
    assert deterministic_routing(logits, 3)[1].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_routers_gradient(device, renormalize):
    logits = gaussian(5, 12, device=device, dtype=torch.float32).requires_grad_()
    pull = gaussian(5, 3, seed=1, device=device, dtype=torch.float32)
    found, exact = (
        torch.autograd.grad((route(logits, 3, renormalize)[0] * pull).sum(), logits)[0]
        for route in (deterministic_routing, exact_routing)
    )
    assert relative_error(found, exact) < 2**-20


def test_both_ops_compile_whole_and_keep_their_bits(device):
    x, w13, w2, *_ = operands(device)

    def block(x):
        return deterministic_experts(x, w13, w2, *deterministic_routing(x[:, :EXPERTS], 4))

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (x, x[:2]):
        assert_same_bits(compiled(batch), block(batch))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 700])
def test_a_graph_follows_its_inputs_at_a_real_shape(tokens):
    w13, w2 = weights_for(32, 2048, 768, "cuda")
    x = gaussian(tokens, 2048, device="cuda")
    replay = capture(
        lambda: deterministic_experts(x, w13, w2, *deterministic_routing(x[:, :32], 8))
    )
    for seed in range(4):
        x.copy_(gaussian(tokens, 2048, seed=seed))
        assert_same_bits(replay(), in_shards(x, w13, w2, *deterministic_routing(x[:, :32], 8), 4))
