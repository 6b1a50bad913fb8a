"""Sets of a weight's rows, across its groups, as the bits of an integer."""

import math
import re
from collections.abc import Iterator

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
