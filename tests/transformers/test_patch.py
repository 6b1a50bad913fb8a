"""The trainer's side by itself. tests/engines/on_policy/ sets it against real servers."""

import copy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from kernel_routes.errors import ConfigError, RouteError
from kernel_routes.transformers import first_difference, head, patch, token_logprobs
from support.ranks import run_ranks
from support.tensors import assert_same_bits, relative_error
from support.trainers import (
    FAMILIES,
    tiny_model,
    token_ids,
    with_checkpointing,
)


@pytest.fixture
def patched(device):
    return lambda family, **changes: patch(tiny_model(family, device, **changes))


def stock_logprobs(model, ids, temperature=1.0):
    logits = model(ids).logits[:, :-1]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def gradients(model, scores):
    pull = torch.randn(scores.shape, generator=torch.Generator().manual_seed(2)).to(scores)
    return torch.autograd.grad((scores * pull).sum(), list(model.parameters()))


def errors_against_float64(ours, stock, exact, ids):
    """Ours and stock's, in a row for the scores and one for each parameter's gradient."""
    results = [token_logprobs(ours, ids, temperature=0.8)]
    results += [stock_logprobs(model, ids, 0.8) for model in (stock, exact)]
    results = [
        (scores.detach(), *gradients(model, scores))
        for model, scores in zip((ours, stock, exact), results, strict=True)
    ]
    return torch.tensor(
        [[relative_error(x, truth) for x in found] for *found, truth in zip(*results, strict=True)]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradients_are_as_close_to_float64_as_stocks(patched, family, device):
    ours, stock = patched(family), tiny_model(family, device)
    exact = copy.deepcopy(stock).double()
    exact.set_experts_implementation("eager")
    assert list(ours.state_dict()) == list(stock.state_dict())
    # A few terms make up the gradient of a decay, so one batch's error varies tenfold in any model.
    batches = token_ids(6, 3, 24, device=device)
    by_batch = [errors_against_float64(ours, stock, exact, ids) for ids in batches]
    errors = torch.stack(by_batch).mean(0)
    assert errors[0, 0] < 1.1 * errors[0, 1]
    assert errors[1:, 0].mean() < errors[1:, 1].mean()
    # A small tensor's error is noisy. Those with a value for each head are held to stock's worst.
    is_tiny = torch.tensor([False, *(x.numel() < 16 for x in ours.parameters())])
    assert (errors[:, 0] < 1.5 * errors[:, 1].where(~is_tiny, errors[:, 1].max())).all()


def test_gradients_repeat_and_checkpointing_changes_no_bit(patched, device):
    model, ids = patched("qwen3_moe", num_experts_per_tok=2).train(), token_ids(2, 9, device=device)
    scores = token_logprobs(model, ids)
    first = gradients(model, scores)
    again = token_logprobs(with_checkpointing(model), ids)
    assert_same_bits(again.detach(), scores.detach())
    names = [name for name, _ in model.named_parameters()]
    for name, a, b in zip(names, first, gradients(model, again), strict=True):
        # On a GPU, only what lies after the last attention repeats.
        if device == "cpu" or name.startswith(("lm_head", "model.norm", "model.layers.1.mlp")):
            assert_same_bits(a, b)


def test_padded_and_packed_batches_give_each_sequence_its_own_bits(patched, device):
    model, lengths = patched("qwen3_moe", num_experts_per_tok=2), (9, 1, 3, 7)
    rows = token_ids(1, sum(lengths), device=device).split(lengths, dim=1)
    alone = [token_logprobs(model, row)[0] for row in rows]
    expected = torch.cat([torch.cat((each.new_zeros(1), each)) for each in alone])
    of_alone = torch.autograd.grad(expected.sum(), list(model.parameters()))

    positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
    layouts = [(torch.cat(rows, dim=1), torch.ones_like(positions), positions)]
    for side in ("left", "right"):
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence([x[0] for x in each], True, padding_side=side)
            for each in (rows, map(torch.ones_like, rows))
        )
        layouts.append((ids, mask, None))
    for ids, mask, positions in layouts:
        found = token_logprobs(model, ids, mask, position_ids=positions)
        by_token = torch.nn.functional.pad(found.detach(), (1, 0))
        assert_same_bits(by_token[mask == 1], expected.detach())
        assert not by_token[mask == 0].any()
        of_batch = torch.autograd.grad(found.sum(), list(model.parameters()))
        assert max(map(relative_error, of_batch, (x.double() for x in of_alone))) < 2**-5


def test_the_models_own_forward_and_a_copy_are_patched_too(patched, device):
    model, ids = patched("llama"), token_ids(2, 9, device=device)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    twin = copy.deepcopy(model)
    with torch.no_grad():
        logits = model(ids[:1, 4:]).logits
        model.lm_head.weight.zero_()
        assert_same_bits(twin(ids, mask).logits[:1, 4:], logits)
    assert twin(ids, labels=ids).loss.requires_grad


def test_a_loaded_model_stays_patched_through_train_and_eval(patched, device, tmp_path):
    """from_pretrained turns hub kernels on, and then each change of mode resets the norms."""
    original, ids = patched("qwen3"), token_ids(2, 9, device=device)
    original.save_pretrained(tmp_path)
    loaded = type(original).from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    patch(loaded, vars(original)["_kernel_routes_engine"])
    for is_training in (True, False):
        found = token_logprobs(loaded.train(is_training), ids)
        assert_same_bits(found.detach(), token_logprobs(original, ids).detach())


def test_a_forward_that_is_replaced_after_the_patch_is_refused(patched, device):
    model = patched("qwen3")
    del model.model.norm.forward
    with pytest.raises(RouteError, match=r"model\.norm .* replaced after patch"):
        token_logprobs(model, token_ids(1, 3, device=device))


def test_master_weights_under_autocast_give_the_bits_of_their_rounded_copy(patched, device):
    model, ids = patched("qwen3_moe"), token_ids(2, 9, device=device)
    expected = token_logprobs(model, ids).detach()
    for parameter in model.float().parameters():
        parameter.data *= 1 + 2**-12
    with pytest.raises(TypeError, match=r"torch\.autocast"):
        token_logprobs(model, ids)
    with torch.autocast(device, torch.bfloat16):
        found = token_logprobs(model, ids)
    assert_same_bits(found.detach(), expected)
    assert all(x.dtype == torch.float32 and x.any() for x in gradients(model, found))


def test_only_a_band_of_the_logits_is_held_at_a_time(patched, device, monkeypatch):
    model, ids, sizes = patched("qwen3"), token_ids(2, 17, device=device), []
    whole = token_logprobs(model, ids)
    expected, logits = gradients(model, whole), head._logits
    monkeypatch.setattr(head, "MOST_LOGITS", 32 * 128)
    monkeypatch.setattr(
        head, "_logits", lambda x, w, t: sizes.append(len(x) * len(w)) or logits(x, w, t)
    )
    banded = token_logprobs(model, ids)
    assert_same_bits(banded.detach(), whole.detach())
    found = gradients(model, banded)
    assert (len(sizes), max(sizes)) == (6, 32 * 128)
    assert_same_bits(found[-1], expected[-1])
    assert max(map(relative_error, found, (x.double() for x in expected))) < 2**-7


@pytest.mark.full
def test_fsdp2_on_two_ranks(tmp_path):
    for printed in run_ranks("fsdp_ranks", 2, tmp_path):
        assert "matched" in printed, printed


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gemma", {}, "its type is gemma"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "is gelu, not gelu_pytorch_tanh"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "sets llama_4_scaling"),
        ("mistral", {"attention_bias": True}, "sets attention_bias"),
        ("llama", {"hidden_act": "gelu"}, "its activation is gelu"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, "sliding window"),
    ],
)
def test_a_model_that_cannot_be_matched_is_refused(family, changes, reason):
    with pytest.raises(RouteError, match=reason):
        patch(tiny_model(family, **changes))


def test_an_unknown_module_is_named_and_nothing_is_patched():
    model = tiny_model("qwen3")
    model.model.layers[1].mlp.up_proj = torch.nn.Sequential(model.model.layers[1].mlp.up_proj)
    with pytest.raises(RouteError, match=r"layers\.1\.mlp\.up_proj .* a Sequential"):
        patch(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_bad_calls_are_refused():
    model, ids = tiny_model("qwen3"), token_ids(1, 4)
    with pytest.raises(RouteError, match=r"Call patch\(model\) first"):
        token_logprobs(model, ids)
    with pytest.raises(ValueError, match="Did you mean vllm"):
        patch(model, "vlm")
    with pytest.raises(RouteError, match="has no lm_head"):
        patch(model.model)
    assert patch(patch(model)) is model
    with pytest.raises(RouteError, match="already patched for vllm"):
        patch(model, "sglang")
    with pytest.raises(RouteError, match="Sample from the server"):
        model.generate(ids, max_new_tokens=1)
    for arguments, message in (
        ({"input_ids": ids[0]}, r"must be \[batch, length\]"),
        ({"input_ids": ids + 300}, "from 0 to 299"),
        ({"temperature": 0}, "must be positive"),
        ({"attention_mask": torch.ones(1, 3)}, "the batch's shape"),
        ({"attention_mask": torch.zeros(1, 4)}, "no token"),
        ({"position_ids": torch.arange(1, 5)[None]}, "from 0, as servers do"),
    ):
        with pytest.raises(ValueError, match=message):
            token_logprobs(model, **{"input_ids": ids} | arguments)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Start the server with KERNEL_ROUTES_FINGERPRINTS"),
        ("", "does not hold one whole request"),
        ('{"ranks": 1, "ids": [7], "positions": [32], "points": {}}', "not in the prefix cache"),
        ('{"ids": [7', "is not a server's fingerprints"),
    ],
)
def test_fingerprints_that_cannot_be_used_are_refused(content, message, tmp_path):
    if content is not None:
        (tmp_path / "rank-0.jsonl").write_text(content)
    with pytest.raises(ConfigError, match=message):
        first_difference(patch(tiny_model("qwen3")), tmp_path)
