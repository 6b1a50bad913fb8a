import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from engine_harness import checkpoints
from kernel_routes.errors import RouteError
from kernel_routes.layers.linear import layer
from kernel_routes.transformers import pack_model
from kernel_routes.weights.freed_tensor import values_of
from support.tensors import assert_same_bits, relative_error


def load(folder, device, dtype=torch.bfloat16):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)


@pytest.mark.parametrize("is_tied", [False, True])
def test_it_is_as_close_to_float64_as_before_with_its_weights_freed(is_tied, device, tmp_path):
    size = checkpoints.SMALL | {"tie_word_embeddings": is_tied}
    plain = load(checkpoints.write_qwen(tmp_path, size, seed=0), device)
    model, exact = pack_model(pack_model(load(tmp_path, device))), copy.deepcopy(plain).double()
    for tokens in (5, 50):
        ids = torch.arange(tokens, device=device)[None] * 7
        with torch.no_grad():
            ours, theirs = (
                relative_error(m(ids).logits, exact(ids).logits) for m in (model, plain)
            )
        assert ours < 1.2 * theirs
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert [layer.find(m).calls for m in linears if values_of(m.weight)] == [2] * 8
    assert bool(values_of(model.get_input_embeddings().weight)) == is_tied
    assert model.state_dict().keys() == plain.state_dict().keys()
    for name, weight in model.state_dict().items():
        assert_same_bits(weight.clone(), plain.state_dict()[name])

    model.set_attn_implementation("eager")  # A traced SDPA gets a mask, and so another kernel.
    with torch.no_grad():
        expected = model(ids).logits
        assert_same_bits(
            torch.compile(model, backend="eager", fullgraph=True)(ids).logits, expected
        )
        model.load_state_dict({name: 2 * weight for name, weight in plain.state_dict().items()})
        assert not torch.equal(model(ids).logits, expected)
        model.load_state_dict(plain.state_dict())
        assert_same_bits(model(ids).logits, expected)


@pytest.mark.full
def test_a_trained_model_generates(smollm2, device):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(smollm2), load(smollm2, device)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    out = pack_model(model).generate(**prompt, max_new_tokens=3, do_sample=False)
    assert "Paris" in tokenizer.decode(out[0])


def test_a_model_with_nothing_to_pack_is_refused_with_the_reason(tmp_path):
    model = load(checkpoints.write_qwen(tmp_path, checkpoints.TINY, seed=0), "cpu", torch.float16)
    with pytest.raises(RouteError, match="q_proj: its weight is float16"):
        pack_model(model)
    with pytest.raises(TypeError, match="not a str"):
        pack_model("Qwen/Qwen3-8B")
