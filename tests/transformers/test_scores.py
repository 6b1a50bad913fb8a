"""Entropy, truncation and the FP32 head, against float64 on the patched model's own states."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernel_routes.transformers import head, patch, token_logprobs, token_scores
from kernel_routes.transformers.sampling import Sampling
from support.tensors import assert_same_bits, relative_error
from support.trainers import tiny_model, token_ids

IDS = token_ids(2, 9)
TOKENS, VOCABULARY = 12, 700


def kept_by_definition(logits, sampling):
    logits = logits.detach().clone()
    logits[:, list(sampling.masked_ids)] = -torch.inf
    ranked, order = logits[:, : sampling.vocab_size].sort(descending=True)
    shares = ranked[:, : sampling.top_k or None].softmax(1)
    is_in = shares.cumsum(1) - shares < sampling.top_p
    is_in &= shares > 0
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, order[:, : is_in.shape[1]], is_in)


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7),
        Sampling(1.0, 20),
        Sampling(1.3, 0, 0.8),
        Sampling(0.7, 50, 0.9, 333),
        Sampling(masked_ids=(3, 200)),
        Sampling(top_k=20, masked_ids=(*range(100, 160),)),
    ],
    ids=lambda sampling: str(sampling)[:100],
)
def test_the_head_and_its_gradients_are_float64s(sampling, is_listed, device, monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 5 * VOCABULARY)
    torch.manual_seed(0)
    ours = [torch.randn(rows, 64).mul(0.5).bfloat16().to(device) for rows in (TOKENS, VOCABULARY)]
    exact = [each.double().requires_grad_() for each in ours]
    logits = exact[0] @ exact[1].T / sampling.temperature
    is_kept = kept_by_definition(logits, sampling)
    targets = is_kept.float().multinomial(1)
    targets[0] = logits[0].argmin()  # As after an update, which can move a token out of reach.
    ids = torch.arange(VOCABULARY, device=device)
    candidates = ids.where(is_kept, -1) if is_listed else None
    is_kept.scatter_(1, targets, True)
    expected = (
        logits.where(is_kept, -torch.inf).log_softmax(1).gather(1, targets),
        torch.distributions.Categorical(logits=logits).entropy()[:, None],
    )
    settings = head.Settings(sampling, fp32=True, has_entropy=True)
    found = head.scores(*(each.requires_grad_() for each in ours), targets, candidates, settings)
    for value, truth in zip(found, expected, strict=True):
        assert relative_error(value.detach(), truth.detach()) < 1e-5
        pull = torch.randn_like(value)
        of_ours = torch.autograd.grad(value, ours, pull, retain_graph=True)
        of_exact = torch.autograd.grad(truth, exact, pull.double(), retain_graph=True)
        assert max(map(relative_error, of_ours, of_exact)) < 2**-7


def test_scores_hold_the_logprobs_and_transformers_router_loss():
    model = patch(tiny_model("qwen3_moe", num_experts_per_tok=2))
    mask = torch.ones_like(IDS)
    mask[0, :4] = 0
    scores = token_scores(model, IDS, mask, 0.8, top_k=40)
    logprobs = token_logprobs(model, IDS, mask, 0.8, top_k=40)
    assert_same_bits(scores.logprobs.detach(), logprobs.detach())
    own = model(IDS, mask, output_router_logits=True)
    entropy = torch.distributions.Categorical(logits=own.logits[:, :-1].double() / 0.8).entropy()
    assert relative_error(scores.entropy.detach(), (entropy * mask[:, :-1]).detach()) < 1e-6
    assert scores.router_loss == own.aux_loss != token_scores(model, IDS).router_loss
    scores.router_loss.backward()
    assert model.model.layers[0].mlp.gate.weight.grad.any()
    assert token_scores(patch(tiny_model("qwen3")), IDS).router_loss is None


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("is_banded", [True, False])
def test_no_tensor_holds_all_the_logits_in_either_pass(is_banded, monkeypatch):
    vocabulary = 2048
    model, ids = patch(tiny_model("qwen3_moe", vocab_size=vocabulary)), token_ids(20, 9)
    all_logits = ids[:, 1:].numel() * vocabulary
    monkeypatch.setattr(head, "MOST_LOGITS", all_logits // 4 if is_banded else all_logits)
    with LargestTensor() as largest:
        scores = token_scores(model, ids, top_k=40)
        (scores.logprobs.sum() + scores.entropy.sum() + scores.router_loss).backward()
    assert (largest.size < all_logits) == is_banded


@torch.no_grad()
def test_last_scores_only_the_last_columns():
    model, mask = patch(tiny_model("qwen3")), torch.ones_like(IDS)
    mask[1, 5:] = 0
    whole = token_scores(model, IDS, mask)
    for last in (0, 3, 8):
        found = token_scores(model, IDS, mask, last=last)
        assert_same_bits(found.logprobs, whole.logprobs[:, 8 - last :])
        assert found.entropy.shape == (2, last)
    only_the_target = IDS[:, -3:, None]
    assert not token_logprobs(model, IDS, candidates=only_the_target, last=3).any()


@torch.no_grad()
@pytest.mark.parametrize(
    ("engine", "setting"),
    [("vllm", {"head_dtype": "float32"}), ("sglang", {"enable_lm_head_fp32": True})],
)
def test_an_fp32_head_by_keyword_or_config(engine, setting):
    rounded, model = (patch(tiny_model("qwen3"), engine, fp32_head=each) for each in (None, True))
    logits = model(IDS).logits
    assert logits.dtype == torch.float32
    assert_same_bits(logits.bfloat16(), rounded(IDS).logits)
    expected = token_logprobs(model, IDS)
    assert not torch.equal(expected, token_logprobs(rounded, IDS))
    model.lm_head.float().weight.mul_(1 + 2**-12)  # A master weight, which the server rounds.
    assert_same_bits(token_logprobs(model, IDS), expected)
    assert_same_bits(token_logprobs(patch(tiny_model("qwen3", **setting), engine), IDS), expected)


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"top_k": 2.5}, "top_k must be"),
        ({"top_k": -2}, "top_k must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_p": float("nan")}, "top_p must be"),
        ({"vocab_size": 0}, "vocab_size must be"),
        ({"masked_ids": [-1]}, "masked_ids must be token ids"),
        ({"masked_ids": [300]}, "masked_ids must be from 0 to 299"),
        ({"last": 9}, "last must be from 0 to 8"),
        ({"candidates": IDS[..., None]}, r"candidates must be \[2, 8, "),
        ({"candidates": IDS[:, 1:, None] + 300}, "candidates must be from 0 to 299"),
    ],
)
def test_bad_settings_are_named(keywords, reason):
    with pytest.raises(ValueError, match=reason):
        token_scores(patch(tiny_model("qwen3")), IDS, **keywords)
