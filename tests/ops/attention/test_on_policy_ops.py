"""RoPE and the log-softmax."""

import pytest
import torch

from kernel_routes.layers.attention import rotary
from kernel_routes.models.common import matching
from kernel_routes.ops.log_softmax import log_softmax
from kernel_routes.ops.rope import rope
from kernel_routes.routes.on_policy import check
from support.graphs import capture
from support.tensors import assert_same_bits, gaussian, inside_nans, relative_error

ANGLES = rotary.Rotary(tuple(0.75**i for i in range(24)), 1.0)
_LONGER = {"factor": 4.0, "original_max_position_embeddings": 1024}
ROPES = {
    "default": {},
    "linear": {"factor": 2.0},
    "llama3": _LONGER | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _LONGER,
    "yarn, in full": _LONGER
    | {"truncate": False, "beta_fast": 16, "mscale": 2, "mscale_all_dim": 1},
}


def test_the_routes_own_check(device):
    assert [finding.passed for finding in check.check(torch.device(device))] == [True] * 6


def exact_rope(x, positions):
    angles = positions.cpu()[:, None, None] * torch.tensor(ANGLES.frequencies, dtype=torch.float64)
    pairs = torch.complex(*x.double().unflatten(1, (-1, 2, 24)).unbind(2))
    turned = pairs * torch.polar(torch.ones_like(angles), angles).to(x.device)
    return torch.cat((turned.real, turned.imag), dim=2).flatten(1)


def test_a_narrow_table_turns_only_the_start_of_each_head(where):
    heads = gaussian(3, 5, 64, device=where).requires_grad_()
    positions = torch.tensor([0, 499, 17], device=where)
    table = rotary.table(ANGLES, 500, heads.dtype, heads.device)

    def turn(x):
        q, k = rope(x[:, :4].flatten(1), x[:, 4], positions, table, x.shape[2])
        return torch.cat((q, k), dim=1).view_as(x)

    found = turn(heads)
    expected = torch.cat((turn(heads[..., :48]), heads[..., 48:]), dim=2)
    assert_same_bits(found.detach(), expected.detach())
    pull = gaussian(3, 5, 64, seed=1, device=where)
    assert_same_bits(*(torch.autograd.grad(x, heads, pull)[0] for x in (found, expected)))


def test_rope_and_its_gradient_on_slices_of_a_wider_tensor(where):
    rows = inside_nans(gaussian(3, 13 * 48, device=where), 3, 2).requires_grad_()
    positions, pull = (
        torch.tensor([0, 499, 17], device=where),
        gaussian(3, 13 * 48, seed=1).to(where),
    )
    table = rotary.table(ANGLES, 500, rows.dtype, rows.device)
    found = torch.cat(rope(*rows.split([11 * 48, 2 * 48], dim=1), positions.int(), table), dim=1)
    exact = exact_rope(rows, positions)
    assert relative_error(found.detach(), exact.detach()) < 2**-8
    ours, theirs = (torch.autograd.grad((x * pull).sum(), rows)[0] for x in (found, exact))
    assert relative_error(ours, theirs.double()) < 2**-7


def test_a_position_outside_the_table_gives_nan(where):
    x, table = (
        gaussian(3, 48, device=where),
        rotary.table(ANGLES, 8, torch.bfloat16, torch.device(where)),
    )
    q, _ = rope(x, x, torch.tensor([-1, 7, 8], device=where), table)
    assert q.isnan().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("name", ROPES)
def test_the_table_is_transformers_within_its_rounding(name):
    qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    settings = ROPES[name] | {"rope_type": name.partition(",")[0], "rope_theta": 1e5}
    config = qwen3.Qwen3Config(head_dim=64, max_position_embeddings=4096, rope_parameters=settings)
    assert matching.unsupported_rope_reason(config.rope_parameters) is None
    cosine, sine = qwen3.Qwen3RotaryEmbedding(config)(torch.zeros(1), torch.arange(4096)[None])
    ours = rotary.table(
        rotary.Rotary.of(config.rope_parameters, config.head_dim),
        4096,
        torch.float32,
        torch.device("cpu"),
    )
    assert (ours - torch.cat((cosine[0, :, :32], sine[0, :, :32]), dim=1)).abs().max() < 1e-3


def test_ropes_that_are_not_matched_are_named():
    for settings, reason in (
        (None, "Transformers 5"),
        ({"rope_type": "longrope"}, "RoPE type is longrope"),
        ({"rope_type": "default", "partial_rotary_factor": 0.5}, "whole head"),
    ):
        assert reason in matching.unsupported_rope_reason(settings)


@pytest.mark.parametrize("columns", [1, 1000, 2051])
def test_log_softmax_of_views_with_masked_and_large_logits(where, columns):
    logits = gaussian(3, columns, scale=5, device=where)
    logits[1, 1:-1], logits[2] = -torch.inf, logits[2] + 3000
    found, exact = log_softmax(inside_nans(logits, 1, 2)), logits.double().log_softmax(1)
    torch.testing.assert_close(found.double(), exact, rtol=2**-22, atol=2**-20)
    ids = torch.tensor([[0, columns - 1]] * 3, device=where, dtype=torch.int32)
    assert_same_bits(log_softmax(logits, ids), found[:, [0, -1]])


@pytest.mark.gpu
def test_both_kernels_follow_their_inputs_in_a_graph():
    x, positions = gaussian(5, 96, device="cuda"), torch.arange(5, device="cuda")
    table = rotary.table(ANGLES, 64, x.dtype, x.device)

    def run():
        q, k = rope(*x.chunk(2, dim=1), positions, table)
        return k, log_softmax(q)

    replay = capture(run)
    for seed in range(8):
        x.copy_(gaussian(5, 96, seed=seed))
        positions += 3
        for found, expected in zip(replay(), run(), strict=True):
            assert_same_bits(found, expected)
