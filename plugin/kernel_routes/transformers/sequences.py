"""Where the sequences of a padded or packed batch lie."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor


def _per_token(name: str, values: object, like: Tensor, *, may_be_one_row: bool) -> Tensor:
    """Returns a value for each token of the flattened batch."""
    shape = like.shape[:2]
    shapes = (shape, (1, shape[1])) if may_be_one_row else (shape,)
    if not isinstance(values, Tensor) or values.shape not in shapes:
        raise ValueError(f"{name} must be a tensor of the batch's shape, {list(shape)}.")
    return values.to(like.device).expand(shape).flatten()


def _firsts_by_number(name: str, numbers: Tensor, begins_row: Tensor) -> Tensor:
    """Marks sequences' first tokens, given the number of each token's sequence in its row."""
    whole = numbers.long()
    steps = whole.diff(prepend=whole[:1])
    if ((whole != numbers) | (whole < 0) | ((steps < 0) & ~begins_row)).any():
        raise ValueError(f"{name} must number a row's sequences in rising order, as in 1, 1, 2, 2.")
    return begins_row | (steps > 0)


def _firsts_by_offset(name: str, offsets: object, begins_row: Tensor) -> Tensor:
    """Marks sequences' first tokens, given their offsets among the real tokens and the total."""
    count = len(begins_row)
    found = offsets.tolist() if isinstance(offsets, Tensor) and offsets.ndim == 1 else []
    is_rising = all(isinstance(each, int) for each in found) and found == sorted(found)
    if not (found and is_rising and found[0] == 0 and found[-1] == count):
        raise ValueError(
            f"{name} must be a tensor of integers that rise from 0 to {count}, the number of "
            "tokens that are not padding."
        )
    is_first = torch.zeros_like(begins_row)
    is_first[[start for start in found if start < count]] = True
    if (begins_row & ~is_first).any():
        raise ValueError(f"{name} has a sequence that runs from one row into the next.")
    return is_first


class Sequences:
    """Each sequence counts its positions from 0, as a request does, wherever it lies in a row."""

    def __init__(
        self,
        like: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        keywords: Mapping[str, object],
    ) -> None:
        """`like` is [batch, length, ...]. `keywords` may hold Transformers' other ways to pack."""
        shape = like.shape[:2]
        device = like.device
        if attention_mask is None:
            attention_mask = torch.ones(shape, dtype=torch.bool, device=device)
        mask = _per_token("attention_mask", attention_mask, like, may_be_one_row=False)

        # The real tokens' places in the flattened batch. All below counts only those.
        (self.places,) = mask.nonzero(as_tuple=True)
        count = len(self.places)
        if not count:
            raise ValueError("The batch has no token that is not padding.")
        self.is_dense = count == shape.numel()
        if position_ids is not None:
            position_ids = _per_token("position_ids", position_ids, like, may_be_one_row=True)
            position_ids = position_ids[self.places]
        is_first = self._find_firsts(like, mask[self.places], position_ids, keywords)
        (firsts,) = is_first.nonzero(as_tuple=True)
        self.starts = torch.cat((firsts, firsts.new_tensor([count]))).int()
        self.lengths: list[int] = self.starts.diff().tolist()
        self.positions = torch.arange(count, device=device) - firsts[is_first.cumsum(0) - 1]
        if position_ids is not None and (position_ids != self.positions).any():
            raise ValueError(
                "position_ids must count each sequence's tokens from 0, as servers do."
            )

    def _find_firsts(
        self, like: Tensor, mask: Tensor, positions: Tensor | None, keywords: Mapping[str, object]
    ) -> Tensor:
        """Whether each real token begins a sequence. All arguments that tell it must agree."""
        rows = self.places // like.shape[1]
        begins_row = rows.diff(prepend=rows[:1] - 1) > 0
        by_argument = {}
        by_mask = _firsts_by_number("attention_mask", mask, begins_row)
        if not torch.equal(by_mask, begins_row):  # A mask of ones says nothing of packing.
            by_argument["attention_mask"] = by_mask
        if positions is not None:
            by_argument["position_ids"] = begins_row | (positions == 0)
        if (numbers := keywords.get("seq_idx")) is not None:
            numbers = _per_token("seq_idx", numbers, like, may_be_one_row=True)
            by_argument["seq_idx"] = _firsts_by_number("seq_idx", numbers[self.places], begins_row)
        for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
            if (offsets := keywords.get(name)) is not None:
                by_argument[name] = _firsts_by_offset(name, offsets, begins_row)
        for one, other in itertools.pairwise(by_argument):
            if not torch.equal(by_argument[one], by_argument[other]):
                raise ValueError(f"{one} and {other} disagree on where the sequences begin.")
        return next(iter(by_argument.values()), begins_row)

    def real_rows(self, x: Tensor) -> Tensor:
        """[batch, length, width] -> [tokens, width]"""
        return x.flatten(0, 1) if self.is_dense else x.flatten(0, 1)[self.places]

    def padded(self, rows: Tensor, like: Tensor) -> Tensor:
        """The inverse of `real_rows`, with zeros for the padding."""
        if not self.is_dense:
            blank = rows.new_zeros((like.shape[:2].numel(), rows.shape[1]))
            rows = blank.index_put((self.places,), rows)
        return rows.reshape(*like.shape[:2], -1)
