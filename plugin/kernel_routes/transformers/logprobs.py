"""The log-probabilities that an on-policy server gave, with a gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernel_routes.models.common import matching, structure
from kernel_routes.transformers import forwards, head
from kernel_routes.transformers.patching import engine_of, require_patched
from kernel_routes.transformers.sampling import Sampling
from kernel_routes.transformers.sequences import Sequences

_INTEGERS = (torch.int32, torch.int64)


class TokenScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor  # Of the whole vocabulary at the temperature, before any truncation.
    router_loss: Tensor | None  # Transformers' load-balancing loss. None without experts.


def _check_ids(input_ids: Tensor, size: int) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in _INTEGERS:
        raise TypeError("input_ids must be a tensor of int32 or int64.")
    if input_ids.ndim != 2 or input_ids.numel() == 0:
        raise ValueError(f"input_ids must be [batch, length], not {list(input_ids.shape)}.")
    if ((input_ids < 0) | (input_ids >= size)).any():
        raise ValueError(f"input_ids must be from 0 to {size - 1}, padding included.")


def _check_candidates(candidates: Tensor, shape: tuple[int, int], size: int) -> None:
    if not isinstance(candidates, Tensor) or candidates.dtype not in _INTEGERS:
        raise TypeError("candidates must be a tensor of int32 or int64.")
    if candidates.ndim != 3 or candidates.shape[:2] != shape:
        raise ValueError(
            f"candidates must be [{shape[0]}, {shape[1]}, most candidates], with a row for each "
            f"score, not {list(candidates.shape)}."
        )
    if ((candidates < -1) | (candidates >= size)).any():
        raise ValueError(f"candidates must be from 0 to {size - 1}, or -1 for padding.")


def _result_shape(input_ids: Tensor, last: int | None) -> tuple[int, int]:
    batch, length = input_ids.shape
    if last is None:
        return batch, length - 1
    if not isinstance(last, int) or not 0 <= last < length:
        raise ValueError(f"last must be from 0 to {length - 1}, not {last}.")
    return batch, last


def _has_router(config: Any) -> bool:
    return any(m.role is structure.Role.ROUTER for _, m in structure.of(config).named_modules())


def _score(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    sampling: Sampling,
    candidates: Tensor | None,
    last: int | None,
    *,
    logprobs_only: bool,
) -> TokenScores:
    inner: Any = require_patched(model)
    config = matching.text_config(inner.config)
    _check_ids(input_ids, config.vocab_size)
    if any(each >= config.vocab_size for each in sampling.masked_ids):
        raise ValueError(f"masked_ids must be from 0 to {config.vocab_size - 1}.")
    shape = _result_shape(input_ids, last)
    if engine_of(inner) == "sglang":  # It reports log-probabilities before top-k and top-p.
        sampling = replace(sampling, top_k=0, top_p=1.0)
    sequences = Sequences(input_ids, attention_mask, position_ids, {})
    length = input_ids.shape[1]
    places = sequences.places[1:]
    columns = places % length - (length - shape[1])
    is_scored = (sequences.positions[1:] > 0) & (columns >= 0)
    before = sequences.places[:-1][is_scored]
    scored = places[is_scored]
    in_result = scored // length, columns[is_scored]
    targets = input_ids.flatten()[scored, None].long()
    if candidates is not None:
        _check_candidates(candidates, shape, config.vocab_size)
        candidates = candidates.to(input_ids.device)[in_result].long()

    def score(x: Tensor, weight: Tensor, fp32: bool) -> tuple[Tensor, ...]:
        settings = head.Settings(sampling, fp32, has_entropy=not logprobs_only)
        found = head.scores(x.flatten(0, 1)[before], weight, targets, candidates, settings)
        return tuple(each.new_zeros(shape).index_put(in_result, each[:, 0]) for each in found)

    keywords: dict[str, Any] = {"sequences": sequences, "return_dict": True}
    if not logprobs_only and _has_router(config):
        is_real = None if attention_mask is None else attention_mask.to(input_ids.device) != 0
        keywords |= {"output_router_logits": True, "attention_mask": is_real}
    token = forwards.INSTEAD_OF_LOGITS.set(score)
    try:
        out = model(input_ids=input_ids, **keywords)
    finally:
        forwards.INSTEAD_OF_LOGITS.reset(token)
    logprobs, entropy = out.logits
    if logprobs.dtype != torch.float32:
        raise TypeError(
            f"The result was cast to {logprobs.dtype}. Leave FSDP's output_dtype unset."
        )
    return TokenScores(logprobs, entropy, getattr(out, "aux_loss", None))


def token_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    position_ids: Tensor | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    *,
    candidates: Tensor | None = None,
    vocab_size: int | None = None,
    masked_ids: Sequence[int] = (),
    last: int | None = None,
) -> Tensor:
    """FP32 [batch, length - 1]. Column i is the log-probability of token i + 1.

    Padding may be on either side. For sequences packed into one row, `position_ids` counts each
    from 0, or the mask numbers them: 1, 1, 2, 2. The result is 0 for padding, and for a sequence's
    first token. With `last`, only that many columns at the end are computed and returned.

    `temperature`, `top_k` and `top_p` are the request's. `candidates` takes the place of the last
    two: for each score, the ids that the server drew from, padded with -1. `vocab_size` is for a
    server that masks the ids from there on, and `masked_ids` for one that masks those.
    """
    sampling = Sampling(float(temperature), top_k, float(top_p), vocab_size, tuple(masked_ids))
    batch = input_ids, attention_mask, position_ids
    return _score(model, *batch, sampling, candidates, last, logprobs_only=True).logprobs


def token_scores(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    position_ids: Tensor | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    *,
    candidates: Tensor | None = None,
    vocab_size: int | None = None,
    masked_ids: Sequence[int] = (),
    last: int | None = None,
) -> TokenScores:
    """As `token_logprobs`, with each position's entropy and the router's loss, from one pass."""
    sampling = Sampling(float(temperature), top_k, float(top_p), vocab_size, tuple(masked_ids))
    batch = input_ids, attention_mask, position_ids
    return _score(model, *batch, sampling, candidates, last, logprobs_only=False)
