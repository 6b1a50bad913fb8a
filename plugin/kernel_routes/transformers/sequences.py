"""Where the sequences of a padded or packed batch lie."""

import functools
from collections import defaultdict

import torch
from torch import Tensor


class Sequences:
    """Each counts its positions from 0, as a request does, wherever it lies in its row."""

    def __init__(
        self, like: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
    ) -> None:
        """`like` is [batch, length, ...]. A position of 0 begins a new sequence."""
        shape, device = like.shape[:2], like.device
        if attention_mask is None:
            attention_mask = torch.ones(shape, dtype=torch.bool, device=device)
        if not isinstance(attention_mask, Tensor) or attention_mask.shape != shape:
            raise ValueError(
                f"attention_mask must be a tensor of the batch's shape, {list(shape)}."
            )
        is_real = attention_mask.to(device) != 0
        is_first = is_real.cumsum(1) == 1
        if position_ids is not None:
            if position_ids.shape not in (shape, (1, shape[1])):
                raise ValueError(f"position_ids must have the batch's shape, {list(shape)}.")
            position_ids = position_ids.to(device).expand(shape)
            is_first |= position_ids == 0

        # The real tokens' places in the flattened batch. All below counts only those.
        (self.places,) = is_real.flatten().nonzero(as_tuple=True)
        self.is_dense = len(self.places) == shape.numel()
        is_first = is_first.flatten()[self.places]
        (firsts,) = is_first.nonzero(as_tuple=True)
        self.starts = torch.cat((firsts, firsts.new_tensor([len(is_first)]))).int()
        self.lengths: list[int] = self.starts.diff().tolist()
        self.positions = torch.arange(len(is_first), device=device) - firsts[is_first.cumsum(0) - 1]
        if not self.lengths:
            raise ValueError("The batch has no token that is not padding.")
        if (
            position_ids is not None
            and (position_ids.flatten()[self.places] != self.positions).any()
        ):
            raise ValueError(
                "position_ids must count each sequence's tokens from 0, as servers do."
            )

    def real_rows(self, x: Tensor) -> Tensor:
        """[batch, length, width] -> [tokens, width]"""
        return x.flatten(0, 1) if self.is_dense else x.flatten(0, 1)[self.places]

    def padded(self, rows: Tensor, like: Tensor) -> Tensor:
        """The inverse, with zeros for the padding."""
        if not self.is_dense:
            blank = rows.new_zeros((like.shape[:2].numel(), rows.shape[1]))
            rows = blank.index_put((self.places,), rows)
        return rows.reshape(*like.shape[:2], -1)

    @functools.cached_property
    def rectangles(self) -> list[Tensor]:
        """[sequences, length] tokens, of about one length each. Padding is one past the last."""
        groups = defaultdict[int, list[int]](list)
        for number, length in enumerate(self.lengths):
            groups[(length - 1).bit_length()].append(number)
        found = []
        for numbers in groups.values():
            steps = torch.arange(max(self.lengths[n] for n in numbers), device=self.starts.device)
            tokens = self.starts[numbers, None] + steps
            found.append(tokens.where(tokens < self.starts[1:][numbers, None], len(self.places)))
        return found
