"""Whatever is done to a patched model, or asked of it, gives the same bits or names the cause."""

import copy
import functools

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

from kernel_routes.errors import RouteError
from kernel_routes.transformers import patch, token_logprobs
from support.tensors import assert_same_bits
from support.trainers import tiny_model, token_ids

IDS = token_ids(1, 7)


def scores(model, *arguments, **keywords):
    return token_logprobs(model, IDS, *arguments, **keywords).detach()


def logits(model, ids=IDS, **keywords):
    return model(ids, **keywords).logits.detach()


def assert_refused(model, reason):
    with pytest.raises(RouteError, match=reason):
        scores(model)
    with pytest.raises(RouteError, match=reason):
        model(IDS)


def new_linear(like, bias=False):
    layer = nn.Linear(like.in_features, like.out_features, bias, dtype=like.weight.dtype)
    layer.weight.data.copy_(like.weight)
    return layer


def wrap_forward(module):
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))


def assign(path, make):
    """A change that sets an attribute to what `make` gives for its old value."""

    def change(model):
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, name, make(getattr(module, name, None)))

    return change


class Quantized(torch.Tensor):
    pass


def test_a_wrapper_that_changes_no_module_is_refused_too():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(RouteError, match="PeftModelForCausalLM is wrapped around"):
        scores(peft.get_peft_model(patch(tiny_model("qwen3")), config))


CHANGES = {
    r"lm_head .* forward was replaced": assign(
        "lm_head.forward", lambda _: lambda x: x.float().repeat(1, 1, 2)
    ),
    r"o_proj .* forward was replaced": lambda m: wrap_forward(m.model.layers[0].self_attn.o_proj),
    r"layers\.1 .* forward was replaced": lambda m: wrap_forward(m.model.layers[1]),
    r"This model .* forward was replaced": wrap_forward,
    r"lm_head .* has a bias": assign("lm_head", lambda old: new_linear(old, bias=True)),
    r"v_proj .* has a bias": assign(
        "model.layers.1.self_attn.v_proj", lambda old: new_linear(old, bias=True)
    ),
    r"lm_head .* a Sequential": assign("lm_head", nn.Sequential),
    r"lm_head .* weight is \[200, 64\]": assign("lm_head.weight", lambda w: nn.Parameter(w[:200])),
    r"lm_head .* a Quantized": assign(
        "lm_head.weight", lambda w: nn.Parameter(w.detach().as_subclass(Quantized))
    ),
    r"lm_head .* ties it": lambda m: setattr(m.config, "tie_word_embeddings", True),
    r"lm_head .* forward hook": lambda m: m.lm_head.register_forward_hook(lambda *a: a[2] * 2),
    r"norm .* forward hook": lambda m: m.model.norm.register_forward_pre_hook(lambda _, x: -x[0]),
    r"act_fn .* a GELU": assign("model.layers.1.mlp.act_fn", lambda _: nn.GELU()),
    r"k_norm .* missing": assign("model.layers.0.self_attn.k_norm", lambda _: None),
    r"layers\.1 .* missing": assign("model.layers", lambda old: old[:1]),
    r"layers\.2 .* does not build": lambda m: m.model.layers.append(m.model.layers[1]),
    r"variance_epsilon is 0\.1": assign("model.norm.variance_epsilon", lambda _: 0.1),
    r"top_k is 1": assign("model.layers.0.mlp.gate.top_k", lambda _: 1),
    r"scaling is 1": assign("model.layers.0.self_attn.scaling", lambda _: 1),
    r"max_norm is 1": assign("model.embed_tokens.max_norm", lambda _: 1),
    r"activation is gelu": lambda m: setattr(m.config, "hidden_act", "gelu"),
    r"mlp .* compiled": lambda m: m.model.layers[1].mlp.compile(backend="eager"),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_is_refused_before_and_after_the_patch(reason):
    early, late = tiny_model("qwen3_moe"), patch(tiny_model("qwen3_moe"))
    CHANGES[reason](early)
    with pytest.raises(RouteError, match=reason):
        patch(early)
    scores(late)  # A pass that succeeds does not excuse the next.
    CHANGES[reason](late)
    assert_refused(late, reason)


def test_changes_outside_the_model_are_refused(monkeypatch):
    model = patch(tiny_model("qwen3"))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_refused(model, "every module has a forward hook")
    kind = type(model.model.layers[0])
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(stock)(lambda *a, **k: stock(*a, **k) * 2))
    assert_refused(model, r"layers\.0 .* class's forward was replaced")


def test_a_decoder_whose_class_skips_hooks_is_refused(monkeypatch):
    model = patch(tiny_model("qwen3"))
    monkeypatch.setattr(type(model.model), "__call__", type(model.model).forward, raising=False)
    assert_refused(model, "class's __call__ was replaced")


def test_a_compiled_model_is_refused():
    assert_refused(torch.compile(patch(tiny_model("qwen3")), backend="eager"), "compiled|Optimized")


def test_calls_that_pass_the_top_module_by_are_checked():
    model = patch(tiny_model("qwen3"))
    wrap_forward(model.lm_head)
    for call in (model.forward, model.model):
        with pytest.raises(RouteError, match="lm_head"):
            call(IDS)


def test_a_new_decoder_needs_another_patch():
    model = patch(tiny_model("qwen3"))
    expected = scores(model)
    model.model = tiny_model("qwen3").model
    assert_refused(model, "Call patch again")
    assert_same_bits(scores(patch(model)), expected)


def test_new_and_copied_layers_are_patched():
    model = patch(tiny_model("qwen3"))
    expected, mlp = scores(model), model.model.layers[0].mlp
    model.lm_head = new_linear(model.lm_head)
    mlp.down_proj = new_linear(mlp.down_proj)
    old = mlp.up_proj
    mlp.up_proj = copy.copy(old)
    old._parameters = {"weight": torch.zeros_like(old.weight), "bias": None}
    assert_same_bits(scores(model), expected)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"], ids=["tied", "untied"])
def test_a_resized_vocabulary_gives_the_bits_of_a_model_built_so(family):
    model, fresh = patch(tiny_model(family)), tiny_model(family, vocab_size=320)
    model.resize_token_embeddings(320, mean_resizing=False)
    fresh.load_state_dict(model.state_dict())
    assert_same_bits(logits(model), logits(patch(fresh)))
    assert_same_bits(scores(model), scores(fresh))


def test_rope_follows_the_config():
    model = patch(tiny_model("qwen3"))
    model.config.rope_parameters["rope_theta"] = 50.0
    fresh = tiny_model("qwen3", rope_parameters=dict(model.config.rope_parameters))
    assert_same_bits(scores(model), scores(patch(fresh)))


def test_what_trainers_add_changes_no_bit():
    model = patch(tiny_model("qwen3_moe"))
    expected, all_logits = scores(model), logits(model)
    outputs = {"output_hidden_states": True, "output_router_logits": True}
    found = logits(model, labels=IDS, num_items_in_batch=6, output_attentions=False, **outputs)
    assert_same_bits(found, all_logits)
    model.enable_input_require_grads()
    model.value_head = nn.Sequential(nn.Linear(64, 1))
    model.model.layers[0] = checkpoint_wrapper.checkpoint_wrapper(model.model.layers[0])
    assert_same_bits(scores(model), expected)


def test_accelerates_mixed_precision_changes_no_bit():
    accelerate = pytest.importorskip("accelerate")
    model = patch(tiny_model("qwen3"))
    expected = scores(model)
    prepared = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model.float())
    assert_same_bits(scores(prepared), expected)


@pytest.mark.parametrize(
    "keywords", [{"is_causal": False}, {"output_attentions": True}, {"sliding_window": 2}], ids=str
)
def test_an_unknown_keyword_is_refused(keywords):
    with pytest.raises(RouteError, match=f"it sets {next(iter(keywords))}"):
        logits(patch(tiny_model("qwen3")), **keywords)


PACKINGS = {
    "attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2, 2]]),
    "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]),
    "seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1, 1]]),
    "cu_seq_lens_q": torch.tensor([0, 3, 7], dtype=torch.int32),
    "cu_seq_lens_k": torch.tensor([0, 3, 7, 7]),
}


def test_every_way_to_pack_gives_each_sequence_its_own_bits():
    model = patch(tiny_model("qwen3"))
    expected = torch.cat([logits(model, ids) for ids in IDS.split([3, 4], dim=1)], dim=1)
    for name, value in PACKINGS.items():
        assert_same_bits(logits(model, **{name: value}), expected)
    assert_same_bits(logits(model, **PACKINGS, max_length_q=4, max_length_k=4), expected)


def test_a_numbered_mask_may_have_padding_and_rows():
    model, ids = patch(tiny_model("qwen3")), token_ids(2, 6)
    mask = torch.tensor([[1, 1, 2, 2, 2, 0], [0, 1, 1, 1, 2, 2]])
    expected = torch.zeros(2, 5)
    for row, start, end in ((0, 0, 2), (0, 2, 5), (1, 1, 4), (1, 4, 6)):
        expected[row, start : end - 1] = token_logprobs(model, ids[row, None, start:end]).detach()
    assert_same_bits(token_logprobs(model, ids, mask).detach(), expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attention_mask": [[1, 2, 1], [1, 1, 1]]}, "rising order"),
        ({"attention_mask": [[0.0, 0.0, -1e9], [0.0, 0.0, 0.0]]}, "rising order"),
        ({"attention_mask": [[0.5, 1, 1], [1, 1, 1]]}, "rising order"),
        ({"cu_seq_lens_q": [0, 3]}, "from 0 to 6"),
        ({"cu_seq_lens_q": [0, 4, 3, 6]}, "from 0 to 6"),
        ({"cu_seq_lens_q": [0, 4, 6]}, "one row into the next"),
        ({"cu_seq_lens_q": [0, 3, 6], "cu_seq_lens_k": [0, 1, 3, 6]}, "disagree"),
        ({"cu_seq_lens_q": [0, 1, 3, 6], "position_ids": [[0, 1, 2]]}, "disagree"),
    ],
)
def test_a_packing_that_is_unclear_is_refused(keywords, message):
    tensors = {name: torch.tensor(value) for name, value in keywords.items()}
    with pytest.raises(ValueError, match=message):
        logits(patch(tiny_model("qwen3")), token_ids(2, 3), **tensors)
