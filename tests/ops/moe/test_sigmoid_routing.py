"""The grouped, biased sigmoid router, and the sigmoid gate."""

import pytest
import torch

from kernel_routes.ops.sigmoid_gate import sigmoid_gate
from kernel_routes.ops.sigmoid_routing import Settings, sigmoid_routing
from kernel_routes.routes.deterministic_experts import self_tests
from support.tensors import assert_same_bits, gaussian, relative_error


def exact_routing(logits, bias, settings):
    scores = logits.double().sigmoid()
    size = len(bias) // settings.groups
    ids = []
    for row in (scores.detach() + bias.double()).tolist():
        groups = [range(first, first + size) for first in range(0, len(row), size)]
        groups.sort(key=lambda group: -sum(sorted(row[e] for e in group)[-2:]))
        allowed = [expert for group in groups[: settings.top_groups] for expert in group]
        ids.append(sorted(allowed, key=lambda expert: (-row[expert], expert))[: settings.top_k])
    ids = torch.tensor(ids, device=logits.device)
    weights = scores.gather(1, ids)
    if settings.renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * settings.scale, ids


@pytest.mark.parametrize(
    ("experts", "settings"),
    [(160, Settings(8, scale=2.5)), (160, Settings(6, 8, 3, False, 1.5)), (12, Settings(3, 4, 2))],
)
def test_choices_weights_and_gradients(where, experts, settings):
    logits = gaussian(9, experts, scale=2, device=where, dtype=torch.float32)
    bias = gaussian(experts, scale=0.2, seed=1, device=where, dtype=torch.float32)
    weights, ids = sigmoid_routing(logits.requires_grad_(), bias, settings)
    exact_weights, exact_ids = exact_routing(logits, bias, settings)
    assert ids.tolist() == exact_ids.tolist()
    assert relative_error(weights.detach(), exact_weights.detach()) < 1e-6
    pull = gaussian(*weights.shape, seed=2, device=where, dtype=torch.float32)
    ours, theirs = (torch.autograd.grad((w * pull).sum(), logits) for w in (weights, exact_weights))
    assert relative_error(ours[0], theirs[0].double()) < 1e-5
    assert_same_bits(sigmoid_routing(logits.detach()[7:8], bias, settings)[0], weights[7:8])
    self_tests.sigmoid_routings(torch.device(where), experts, *settings)


def test_ties_go_to_the_lower_group_and_expert(where):
    logits = torch.zeros(1, 12, device=where)
    logits[0, 10] = 1
    _, ids = sigmoid_routing(logits, torch.zeros(12, device=where), Settings(5, 4, 2))
    assert ids.tolist() == [[10, 0, 1, 2, 9]]


@pytest.mark.parametrize(
    ("bias", "settings", "message"),
    [
        (torch.zeros(12), Settings(2, 5, 1), "not 5 equal groups"),
        (torch.zeros(12), Settings(2, 4, 5), "takes 5 of 4 groups"),
        (torch.zeros(12), Settings(4, 4, 1), "fewer than 4 experts"),
        (torch.zeros(12).bfloat16(), Settings(2), "a float32 for each expert"),
    ],
)
def test_bad_settings_are_named(bias, settings, message):
    with pytest.raises(ValueError, match=message):
        sigmoid_routing(torch.zeros(1, 12), bias, settings)


def test_the_gate_rounds_twice_and_is_opaque_to_the_compiler():
    x, gate = gaussian(5, 64), gaussian(5, 1, seed=1)
    expected = (x.double() * gate.double().sigmoid().bfloat16()).bfloat16()
    assert_same_bits(sigmoid_gate(x, gate), expected)
    graph = torch._dynamo.export(sigmoid_gate)(x, gate).graph_module
    assert "kernel_routes.sigmoid_gate" in graph.code
    assert_same_bits(graph(x, gate), expected)
