"""Sets of a weight's rows, across its groups, as the bits of an integer."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor


def every_row(shape: tuple[int, ...]) -> int:
    return (1 << math.prod(shape[:-1])) - 1


def spanned_by(view: Tensor, row_bytes: int) -> int:
    if view.numel() == 0:
        return 0
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    first, last = ((view.storage_offset() + i) * view.itemsize // row_bytes for i in (0, reach))
    return (1 << last + 1) - (1 << first)


def runs(rows: int) -> Iterator[slice]:
    return (slice(*run.span()) for run in re.finditer("1+", f"{rows:b}"[::-1]))


@dataclass
class RowLog:
    """What has happened to each of a weight's rows."""

    blank: int  # Never written, so they read as zeros, whatever the packed form holds.
    written: int = 0  # Since the last packing.
    overwritten: int = 0  # Those of them whose old values no longer matter.
    lost: int = 0  # Their last write found no memory.

    def note_write(self, rows: int, *, overwrites: bool) -> None:
        self.written |= rows
        if overwrites:
            self.overwritten |= rows

    def note_packed(self, *, blank: int) -> None:
        self.blank = blank
        self.lost &= ~self.overwritten
        self.forget_writes()

    def forget_writes(self) -> None:
        self.written = 0
        self.overwritten = 0


def fill_blank(plain: Tensor, blank: int) -> None:
    """Zeros are escapes, so rows that are still to come are packed with a real row's values."""
    matrix = plain.flatten(0, -2)
    for run in runs(blank):
        real = next(runs(every_row(plain.shape) & ~blank)).start
        matrix[run] = matrix[real]


def zero(plain: Tensor, rows: int) -> None:
    for run in runs(rows):
        plain.flatten(0, -2)[run] = 0
