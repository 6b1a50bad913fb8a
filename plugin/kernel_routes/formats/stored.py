"""A weight in a format of ours: making one, updating it in place, and reading it back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from kernel_routes.formats import tiling

HEADER_BYTES = 128
DTYPES = (torch.bfloat16, torch.float16)


class UnfitWeightError(ValueError):
    """The format cannot hold these values."""


@dataclass(frozen=True)
class Survey:
    """What one pass over a weight says of its stored form, before any memory is taken."""

    nbytes: int
    refusal: UnfitWeightError | None = None
    base: int = 0
    patch_count: int = 0


@dataclass(frozen=True, eq=False)
class StoredWeight(ABC):
    """All that can change with the values lives in `data`, so a CUDA graph survives `repack`."""

    format_number: ClassVar[int]  # As in csrc/linear.cu.
    is_lossless: ClassVar[bool]

    data: Tensor
    shape: tuple[int, int]
    # If kept, what the kernel reads after an update that did not fit.
    original: Tensor | None = None
    dtype: torch.dtype = torch.bfloat16

    @property
    def nbytes(self) -> int:
        """The size of the stored form, any spare room included."""
        return self.data.numel()

    @property
    def device(self) -> torch.device:
        return self.data.device

    @staticmethod
    @abstractmethod
    def least_nbytes(rows: int, columns: int) -> int: ...

    @staticmethod
    @abstractmethod
    def survey(weight: Tensor) -> Survey: ...

    @abstractmethod
    def encode(self, weight: Tensor, found: Survey) -> None:
        """Writes everything after the header."""

    @abstractmethod
    def decode(self, tiles: slice, base: int) -> Tensor:
        """The rows that these tiles hold, with those of padding."""

    def refusal(self, found: Survey) -> UnfitWeightError | None:
        """Why the surveyed values do not fit this buffer, if they do not."""
        return found.refusal


Stored = TypeVar("Stored", bound=StoredWeight)


def require_stored(stored: object) -> None:
    if not isinstance(stored, StoredWeight):
        raise TypeError(f"packed must come from pack(), and is a {type(stored).__name__}.")


def _require_matrix(weight: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"A weight must be a tensor, not a {type(weight).__name__}.")
    if weight.dtype not in DTYPES:
        raise TypeError(f"Only bfloat16 and float16 weights can be packed, not {weight.dtype}.")
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"A weight must be a non-empty matrix, not of shape {list(weight.shape)}.")


def _header(stored: StoredWeight) -> Tensor:
    return stored.data[:8].view(torch.int32)  # is_current, base


def allocate(kind: type[Stored], weight: Tensor, found: Survey, *, keep_original: bool) -> Stored:
    """An empty weight for `write`. Apart from `store`, so that callers can pick the pool."""
    if keep_original and weight.stride(1) != 1:
        raise ValueError("An original that is kept must have contiguous rows.")
    data = torch.zeros(found.nbytes, dtype=torch.uint8, device=weight.device)
    rows, columns = weight.shape
    return kind(data, (rows, columns), weight.detach() if keep_original else None, weight.dtype)


def write(stored: StoredWeight, weight: Tensor, found: Survey) -> UnfitWeightError | None:
    """Values that do not fit send the kernel to the original, and the reason is returned."""
    refusal = stored.refusal(found)
    # Should this be interrupted, the original is read and not half a copy.
    _header(stored).zero_()
    if refusal is None:
        stored.encode(weight.detach(), found)
    # A blocking copy: kernels read a stored weight without waiting for their predecessor.
    header = torch.tensor([refusal is None, found.base], dtype=torch.int32, device="cpu")
    _header(stored).copy_(header)
    return refusal


def store(kind: type[Stored], weight: Tensor, *, keep_original: bool) -> Stored:
    _require_matrix(weight)
    found = kind.survey(weight.detach())
    if found.refusal:
        raise found.refusal
    stored = allocate(kind, weight, found, keep_original=keep_original)
    write(stored, weight, found)
    return stored


def repack(packed: StoredWeight, weight: Tensor) -> bool:
    """Puts new values in place, in the kept original too, and says whether the format held them.

    If it did not, products read the original until a later update fits. With no original,
    UnfitWeightError is raised and the old values stay whole.
    """
    require_stored(packed)
    _require_matrix(weight)
    if (weight.shape, weight.dtype, weight.device) != (packed.shape, packed.dtype, packed.device):
        raise ValueError(
            f"The update is {weight.dtype} {list(weight.shape)} on {weight.device}, "
            f"but the packed weight is {packed.dtype} {list(packed.shape)} on {packed.device}."
        )
    found = packed.survey(weight.detach())
    if packed.original is None:
        if refusal := packed.refusal(found):
            raise refusal
    elif not packed.original.is_set_to(weight):
        packed.original.copy_(weight.detach())
    return write(packed, weight, found) is None


def unpack_bands(stored: StoredWeight) -> Iterator[tuple[slice, Tensor]]:
    """Yields the weight a band of rows at a time, decoded from what the kernel would read."""
    is_current, base = _header(stored).tolist()
    for rows, tiles in tiling.bands(stored.shape, stored.device):
        if is_current:
            yield rows, stored.decode(tiles, base)[: rows.stop - rows.start]
        elif stored.original is not None:
            yield rows, stored.original[rows]
        else:
            raise ValueError("This packed weight was not written completely.")


def unpack(packed: StoredWeight) -> Tensor:
    """The weight as the kernel reads it: after `pack`, the original bit for bit."""
    require_stored(packed)
    weight = torch.empty(packed.shape, dtype=packed.dtype, device=packed.device)
    for rows, band in unpack_bands(packed):
        weight[rows] = band
    return weight
