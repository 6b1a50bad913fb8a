"""A weight in a format of ours: making one, updating it in place, and reading it back."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from kernel_routes.formats import tiling

HEADER_BYTES = 128
DTYPES = (torch.bfloat16, torch.float16)
PLAIN = 0  # The format number of an ordinary tensor.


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

    format_number: ClassVar[int]
    layout_version: ClassVar[int] = 0  # The newest that this class and its reader know.
    is_lossless: ClassVar[bool]
    source_dtypes: ClassVar[tuple[torch.dtype, ...]] = DTYPES
    # The name of its device reader, as csrc/core.cuh describes one, and C++ that defines it.
    reader: ClassVar[str]
    reader_source: ClassVar[str]
    has_wgmma_kernel: ClassVar[bool] = False  # Otherwise large batches unpack it first.

    data: Tensor
    shape: tuple[int, ...]  # [rows, columns], or [groups, rows, columns].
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

    @property
    def groups(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @functools.cached_property
    def layout(self) -> str:
        """What a prepared launch depends on. Like layers share it, whatever their spare room."""
        is_whole = self.data.is_contiguous() and self.nbytes >= self.least_nbytes(*self.shape)
        return f"{type(self)} {self.shape} {self.dtype} {self.data.dtype} {is_whole}"

    @staticmethod
    @abstractmethod
    def least_nbytes(*shape: int) -> int: ...

    @staticmethod
    @abstractmethod
    def survey(weight: Tensor) -> Survey: ...

    @classmethod
    def survey_dummy(cls, weight: Tensor) -> Survey:
        """For values that say nothing of those that will replace them."""
        return cls.survey(weight)

    @abstractmethod
    def encode(self, weight: Tensor, found: Survey) -> None:
        """Writes everything after the header."""

    @abstractmethod
    def decode(self, tiles: slice, base: int) -> Tensor:
        """The rows that these tiles hold, with those of padding."""

    def refusal(self, found: Survey) -> UnfitWeightError | None:
        """Why the surveyed values do not fit this buffer, if they do not."""
        return found.refusal

    def patch_sections(self) -> tuple[int, int]:
        """For the reader: the bytes at which the index and the patches start."""
        return 0, 0


Stored = TypeVar("Stored", bound=StoredWeight)
FORMATS: dict[int, type[StoredWeight]] = {}


def register(kind: type[Stored]) -> type[Stored]:
    if kind.format_number <= PLAIN or FORMATS.setdefault(kind.format_number, kind) is not kind:
        raise ValueError(f"{kind.__name__} cannot have the format number {kind.format_number}.")
    return kind


def format_of(number: int) -> type[StoredWeight]:
    if number not in FORMATS:
        raise ValueError(f"No format has the number {number}. These exist: {sorted(FORMATS)}.")
    return FORMATS[number]


def require_stored(stored: object) -> None:
    if not isinstance(stored, StoredWeight):
        raise TypeError(f"packed must come from pack(), and is a {type(stored).__name__}.")
    if format_of(stored.format_number).reader != stored.reader:
        raise ValueError(f"{type(stored).__name__} is not a registered format.")


def _require_source(kind: type[StoredWeight], weight: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"A weight must be a tensor, not a {type(weight).__name__}.")
    if weight.dtype not in kind.source_dtypes:
        names = " and ".join(str(dtype).removeprefix("torch.") for dtype in kind.source_dtypes)
        raise TypeError(f"Only {names} weights can be packed, not {weight.dtype}.")
    if weight.ndim not in (2, 3) or weight.numel() == 0:
        raise ValueError(
            "A weight must be a non-empty matrix, or a stack of them, "
            f"not of shape {list(weight.shape)}."
        )


def _header(stored: StoredWeight) -> Tensor:
    return stored.data[:16].view(torch.int32)  # As in csrc/stored.cuh.


def allocate(kind: type[Stored], weight: Tensor, found: Survey, *, keep_original: bool) -> Stored:
    """An empty weight for `write`. Apart from `store`, so that callers can pick the pool."""
    if keep_original and weight.stride(-1) != 1:
        raise ValueError("An original that is kept must have contiguous rows.")
    data = torch.zeros(found.nbytes, dtype=torch.uint8, device=weight.device)
    return kind(data, tuple(weight.shape), weight.detach() if keep_original else None, weight.dtype)


def write(stored: StoredWeight, weight: Tensor, found: Survey) -> UnfitWeightError | None:
    """Values that do not fit send the kernel to the original, and the reason is returned."""
    refusal = stored.refusal(found)
    # Should this be interrupted, the original is read and not half a copy.
    _header(stored).zero_()
    if refusal is None:
        stored.encode(weight.detach(), found)
    # A blocking copy: kernels read a stored weight without waiting for their predecessor.
    words = [refusal is None, found.base, stored.format_number, stored.layout_version]
    _header(stored).copy_(torch.tensor(words, dtype=torch.int32, device="cpu"))
    return refusal


def store(kind: type[Stored], weight: Tensor, *, keep_original: bool = False) -> Stored:
    _require_source(kind, weight)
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
    _require_source(type(packed), weight)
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


def unpack_bands(stored: StoredWeight) -> Iterator[tuple[tiling.Band, Tensor]]:
    """Yields the weight a band of rows at a time, decoded from what the kernel would read."""
    is_current, base, number, version = _header(stored).tolist()
    # The first release wrote neither a number nor a version.
    if number not in (0, stored.format_number) or not 0 <= version <= stored.layout_version:
        raise ValueError(
            f"The buffer holds version {version} of format {number}, and {type(stored).__name__} "
            f"reads format {stored.format_number} up to version {stored.layout_version}."
        )
    for band, tiles in tiling.bands(stored.shape, stored.device):
        if is_current:
            yield band, stored.decode(tiles, base)[: band[-1].stop - band[-1].start]
        elif stored.original is not None:
            yield band, stored.original[band]
        else:
            raise ValueError("This packed weight was not written completely.")


def unpack(packed: StoredWeight) -> Tensor:
    """The weight as the kernel reads it: after `pack`, the original bit for bit."""
    require_stored(packed)
    weight = torch.empty(packed.shape, dtype=packed.dtype, device=packed.device)
    for band, values in unpack_bands(packed):
        weight[band] = values
    return weight
