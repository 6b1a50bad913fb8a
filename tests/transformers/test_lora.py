"""A model with LoRA has the bits of a plain one that was given its `server_weights`."""

import copy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("peft")

from kernel_routes import ops
from kernel_routes.errors import RouteError
from kernel_routes.transformers import lora, patch, server_weights, token_logprobs
from support.tensors import assert_same_bits, relative_error
from support.trainers import tiny_model, token_ids, with_checkpointing, with_lora

IDS = token_ids(2, 9)
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}
CASES = [
    ("llama", {"bias": "all", "use_rslora": True}),
    ("qwen2", {"r": 3, "task_type": None}),
    ("qwen3_moe", EXPERTS | {"target_modules": ["q_proj"]}),
    ("qwen3_next", {}),
]


def scores(model):
    return token_logprobs(model, IDS).detach()


def as_served(family, model):
    plain = tiny_model(family)
    missing, unexpected = plain.load_state_dict(dict(server_weights(model)), strict=False)
    assert (missing, unexpected) == (["lm_head.weight"] * plain.config.tie_word_embeddings, [])
    return patch(plain)


@pytest.mark.parametrize("patches_first", [True, False])
@pytest.mark.parametrize(("family", "settings"), CASES)
def test_the_forward_multiplies_what_the_server_gets(family, settings, patches_first):
    base = tiny_model(family)
    model = with_lora(patch(base), **settings) if patches_first else with_lora(base, **settings)
    before = copy.deepcopy(model.state_dict())
    found = scores(model if patches_first else patch(model))
    assert_same_bits(found, scores(as_served(family, model)))
    for name, tensor in model.state_dict().items():
        assert_same_bits(tensor, before[name])
    with model.disable_adapter():
        assert_same_bits(scores(model), scores(patch(tiny_model(family))))
        assert not torch.equal(scores(model), found)


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_scores_and_gradients_are_those_of_peft_in_float64(family, settings):
    model = with_lora(tiny_model(family), **settings)
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")
    expected = exact(IDS).logits[:, :-1].log_softmax(-1).gather(2, IDS[:, 1:, None])[..., 0]
    found = token_logprobs(with_checkpointing(patch(model)), IDS)
    assert relative_error(found.detach(), expected.detach()) < 2**-7
    found.sum().backward()
    expected.sum().backward()
    for ours, truth in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad is None) == (truth.grad is None)
        # The softmax cancels a bias on the keys, so its gradient is mostly noise.
        if ours.grad is not None and ours.ndim > 1:
            assert relative_error(ours.grad, truth.grad) < 2**-4


@pytest.mark.parametrize("rank", [3, 16])
def test_one_layer_on_each_device(rank, device):
    model = patch(with_lora(tiny_model("qwen3"), r=rank).to(device))
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    x = torch.randn(2, 70, 64, device=device).bfloat16().requires_grad_()
    sent = dict(server_weights(model))["model.layers.0.mlp.up_proj.weight"]
    out = layer(x)
    assert_same_bits(out.detach(), ops.deterministic_linear(x.detach(), sent))
    ours = x, layer.lora_B["default"].weight, layer.lora_A["default"].weight
    rows, up, down = exact = [each.detach().double().requires_grad_() for each in ours]
    expected = rows @ (layer.weight.double() + layer.scaling["default"] * up @ down).T
    pull = torch.randn_like(out)
    found = torch.autograd.grad(out, ours, pull)
    truth = torch.autograd.grad(expected, exact, pull.double())
    assert max(map(relative_error, found, truth)) < 2**-7


@pytest.mark.parametrize("experts", [(), (3,)])
def test_a_merge_has_a_gradient_where_vllm_has_replaced_matmul(experts):
    """Its invariant mode does so on sm_8x, for a colocated trainer too."""
    up = torch.ones(*experts, 4, 2, requires_grad=True)
    down = torch.ones(*experts, 2, 8)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("matmul", torch.bmm if experts else torch.mm, "CPU")
        lora.merged(torch.zeros(*experts, 4, 8), up, down, torch.bfloat16).sum().backward()
    assert up.grad.unique().tolist() == [8]


def test_two_adapters_and_master_weights():
    model = with_lora(tiny_model("qwen3").float())
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    for parameter in model.parameters():
        parameter.data *= 1 + 2**-10
    with torch.autocast("cpu", torch.bfloat16):
        found = scores(patch(model))
    assert_same_bits(found, scores(as_served("qwen3", model)))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "q_proj .* a DoraLinearVariant"),
        ({"lora_dropout": 0.05}, "q_proj .* no lora_dropout"),
        ({"lora_bias": True}, "q_proj .* lora_bias"),
        ({"target_modules": ["lm_head"]}, "lm_head .* a Linear from peft"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens .* from peft"),
        ({"modules_to_save": ["norm"]}, "ModulesToSaveWrapper from peft"),
    ],
)
def test_what_cannot_be_merged_is_named(settings, reason):
    model = with_lora(patch(tiny_model("llama")), **settings).train()
    with pytest.raises(RouteError, match=reason):
        scores(model)
    with pytest.raises(RouteError, match=reason):
        next(server_weights(model))


def test_a_merge_in_place_is_refused_and_an_unloaded_model_is_plain():
    model = patch(with_lora(tiny_model("qwen3")))
    model.merge_adapter()
    with pytest.raises(RouteError, match="merged in place"):
        scores(model)
    merged, fresh = model.merge_and_unload(), tiny_model("qwen3")
    fresh.load_state_dict(merged.state_dict())
    assert_same_bits(scores(merged), scores(patch(fresh)))
