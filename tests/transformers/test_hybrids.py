"""Patched models with gated delta nets or shared experts. test_patch.py has their gradients."""

from unittest import mock

import pytest
import torch

from kernel_routes import ops
from kernel_routes.engines import updates
from kernel_routes.errors import RouteError
from kernel_routes.routes.on_policy.pushed import CheckpointFilter
from kernel_routes.transformers import patch, token_logprobs, token_scores
from support.tensors import assert_same_bits

transformers = pytest.importorskip("transformers")

from engine_harness import hybrid_checkpoints
from support.trainers import tiny_model, token_ids, with_checkpointing

FAMILIES = ["glm4_moe", "qwen3_5_moe_text", "qwen3_next"]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_state_passes_between_sequences_or_through_padding(family):
    model, lengths = patch(tiny_model(family, num_experts_per_tok=2)), (6, 2, 5)
    rows = token_ids(1, sum(lengths)).split(lengths, dim=1)
    alone = torch.cat([model(row).logits[0] for row in rows]).detach()

    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packed = with_checkpointing(model)(torch.cat(rows, dim=1), position_ids=positions).logits
    assert_same_bits(packed[0].detach(), alone)
    packed.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())

    ids, mask = (
        torch.nn.utils.rnn.pad_sequence([x[0] for x in each], True, padding_side="left")
        for each in (rows, map(torch.ones_like, rows))
    )
    assert_same_bits(model(ids, mask).logits[mask == 1].detach(), alone)


def follow_other_choices(model, calls):
    """Where its router differs from one of these calls, it takes that call's choice."""
    calls, differing = iter(calls), []

    def replace(_, inputs):
        x, ids, weights = inputs
        *_, their_weights, their_ids = next(calls).args
        differs = (ids.sort().values != their_ids.sort().values).any(1, keepdim=True)
        differing.extend(differs.flatten().tolist())
        return x, their_ids.long().where(differs, ids), their_weights.where(differs, weights)

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(replace)
    return differing


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_token_is_within_rounding_of_fp32_but_for_ties_between_experts(family, tmp_path):
    folder, ids = hybrid_checkpoints.write(tmp_path, family), token_ids(20, 12)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with mock.patch.object(ops, "deterministic_experts", wraps=ops.deterministic_experts) as op:
        found = token_logprobs(patch(load(folder, dtype=torch.bfloat16)), ids)
    exact = load(folder, dtype=torch.float32)
    differing = follow_other_choices(exact, op.call_args_list)
    expected = exact(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    assert (found - expected).abs().max() < 0.02
    assert sum(differing) < 0.05 * len(differing)


@pytest.mark.parametrize("family", FAMILIES)
def test_master_weights_give_the_bits_of_their_rounded_copy(family):
    model, ids = patch(tiny_model(family)), token_ids(2, 7)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    expected = token_logprobs(model, ids).detach()
    for parameter in model.parameters():
        parameter.data = parameter.data.float() * (1 + 2**-12)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(token_scores(model, ids).logprobs.detach(), expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"output_gate_type": "sigmoid"}, "sets output_gate_type"),
        ({"linear_allow_neg_eigval": True}, "sets linear_allow_neg_eigval"),
        ({"attn_output_gate": False}, "sets attn_output_gate"),
        ({"layer_types": ["linear_attention"] * 2}, "no layer of full attention"),
    ],
)
def test_a_setting_that_only_an_engine_follows_is_refused(changes, reason):
    with pytest.raises(RouteError, match=reason):
        patch(tiny_model("qwen3_5_text", **changes))


def test_a_rounded_router_bias_is_refused():
    with pytest.raises(RouteError, match="e_score_correction_bias is not a buffer in float32"):
        patch(tiny_model("glm4_moe").bfloat16())


def test_a_model_with_its_tower_scores_text_as_its_language_model_does(tmp_path):
    folder = hybrid_checkpoints.write(tmp_path, "qwen3_5_moe_text", in_wrapper=True)
    whole = patch(transformers.AutoModelForImageTextToText.from_pretrained(folder))
    text = patch(transformers.AutoModelForCausalLM.from_pretrained(folder))
    ids, mask = token_ids(2, 5), torch.tensor([[0, 1, 1, 1, 1], [1, 1, 2, 2, 2]])
    with torch.no_grad():
        for found, expected in zip(
            *(token_scores(m, ids, mask) for m in (whole, text)), strict=True
        ):
            assert_same_bits(found, expected)
    with pytest.raises(RouteError, match="only text, and pixel_values holds images"):
        whole(ids, pixel_values=torch.zeros(4, 1536), image_grid_thw=torch.tensor([[1, 2, 2]]))
    with pytest.raises(RouteError, match="Sample from the server"):  # It passes no image.
        whole.generate(ids, max_new_tokens=1)
    whole.model.language_model.norm.register_forward_hook(print)
    with pytest.raises(RouteError, match=r"model\.language_model\.norm cannot match"):
        whole(ids)


def test_an_update_skips_a_published_checkpoints_draft_model():
    drafts = {"glm4_moe": "model.layers.2.eh_proj.weight", "qwen3_next": "mtp.fc.weight"}
    for family, draft in drafts.items():
        model = tiny_model(family, num_nextn_predict_layers=1)
        tensors = model.state_dict()
        pushed = [*tensors.items(), (draft, torch.zeros(1))]
        assert [name for name, _ in CheckpointFilter(model.config)(pushed)] == list(tensors)
        assert updates.take_rejection() is None
