"""How a request was sampled, and so which tokens its log-probabilities are normalized over."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kernel_routes.ops import truncation


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    vocab_size: int | None = None  # The server masks the ids from this one on.
    masked_ids: tuple[int, ...] = ()  # And these.

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ValueError(
                f"temperature must be positive, not {self.temperature}. For greedy, pass 1."
            )
        if not isinstance(self.top_k, int) or self.top_k < -1:
            raise ValueError(f"top_k must be a whole number, or 0 for no limit, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        size = self.vocab_size
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"vocab_size must be a positive whole number, not {size}.")
        if not all(isinstance(each, int) and each >= 0 for each in self.masked_ids):
            raise ValueError(f"masked_ids must be token ids, not {list(self.masked_ids)}.")

    @property
    def has_cutoff(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def masked_columns(self, start: int, count: int) -> list[int]:
        """Where `masked_ids` lie among `count` tokens from `start`."""
        return [each - start for each in self.masked_ids if start <= each < start + count]

    def cutoffs(self, logits: Tensor) -> Tensor:
        """The least logit that top-k and top-p keep in each row."""
        logits = logits[:, : self.vocab_size]
        count, columns = logits.shape
        if masked := self.masked_columns(0, columns):
            logits = logits.clone()
            logits[:, masked] = -torch.inf
        widest = self.top_k if 0 < self.top_k < columns else columns
        top_k = logits.new_full((count,), widest, dtype=torch.int64)
        top_p = None
        if self.top_p < 1:
            top_p = logits.new_full((count,), self.top_p, dtype=torch.float32)
        return truncation.cutoffs(logits, top_k, top_p, widest)


def _listed(ids: Tensor, start: int, count: int) -> Tensor:
    """For each row, whether its `ids` hold each of `count` tokens from `start`."""
    columns = ids - start
    spare_column = count
    columns = columns.where((columns >= 0) & (columns < count), spare_column)
    listed = ids.new_zeros((len(ids), count + 1), dtype=torch.bool)
    return listed.scatter_(1, columns, True)[:, :count]


def restricted(
    logits: Tensor,
    start: int,
    sampling: Sampling,
    targets: Tensor,
    cutoffs: Tensor | None,
    candidates: Tensor | None,
) -> Tensor:
    """The logits of the tokens from `start`, with -inf for those that the server could not draw.

    A target always stays. Once the weights have moved it may be cut off, and would score -inf.
    """
    count = logits.shape[1]
    is_whole = sampling.vocab_size is None or sampling.vocab_size >= start + count
    masked = sampling.masked_columns(start, count)
    if is_whole and not masked and cutoffs is None and candidates is None:
        return logits
    if candidates is not None:
        is_kept = _listed(candidates, start, count)
    elif cutoffs is not None:
        is_kept = logits >= cutoffs
    else:
        is_kept = torch.ones_like(logits, dtype=torch.bool)
    if sampling.vocab_size is not None:
        is_kept[:, max(0, sampling.vocab_size - start) :] = False
    if masked:
        is_kept[:, masked] = False
    is_kept |= _listed(targets, start, count)
    return logits.where(is_kept, -torch.inf)
