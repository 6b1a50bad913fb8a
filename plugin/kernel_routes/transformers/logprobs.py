"""The log-probabilities that an on-policy server gave, with a gradient."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.transformers import forwards, head
from kernel_routes.transformers.patching import require_patched
from kernel_routes.transformers.sequences import Sequences


def _check(model: nn.Module, input_ids: Tensor, temperature: float) -> None:
    config: Any = require_patched(model).config
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError("input_ids must be a tensor of int32 or int64.")
    if input_ids.ndim != 2 or input_ids.numel() == 0:
        raise ValueError(f"input_ids must be [batch, length], not {list(input_ids.shape)}.")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive, not {temperature}. For greedy, pass 1.")
    size = config.vocab_size
    if ((input_ids < 0) | (input_ids >= size)).any():
        raise ValueError(f"input_ids must be from 0 to {size - 1}, padding included.")


def token_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    *,
    position_ids: Tensor | None = None,
) -> Tensor:
    """FP32 [batch, length - 1]. Column i is the log-probability of token i + 1.

    Padding may be on either side. For sequences packed into one row, `position_ids` counts each
    from 0, or the mask numbers them: 1, 1, 2, 2. The result is 0 for padding, and for a sequence's
    first token.
    """
    _check(model, input_ids, temperature)
    sequences = Sequences(input_ids, attention_mask, position_ids, {})
    follows = sequences.positions[1:] > 0
    before = sequences.places[:-1][follows]
    scored = sequences.places[1:][follows]
    targets = input_ids.flatten()[scored, None].long()

    def score(x: Tensor, weight: Tensor) -> Tensor:
        found = head.scores(x.flatten(0, 1)[before], weight, targets, float(temperature))
        out = found.new_zeros(input_ids.numel()).index_put((scored,), found[:, 0])
        return out.view(input_ids.shape)[:, 1:].clone(memory_format=torch.contiguous_format)

    token = forwards.INSTEAD_OF_LOGITS.set(score)
    try:
        out: Tensor = model(input_ids=input_ids, sequences=sequences, return_dict=True).logits
    finally:
        forwards.INSTEAD_OF_LOGITS.reset(token)
    if out.dtype != torch.float32:
        raise TypeError(f"The result was cast to {out.dtype}. Leave FSDP's output_dtype unset.")
    return out
