"""What a format is, and the registry of formats."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from kernel_routes.formats import tiling

HEADER_BYTES = 128
DTYPES = (torch.bfloat16, torch.float16)
PLAIN = 0  # The format number of an ordinary tensor.
# An attribute of `data`, which is all that an op passes: the unpacked weight's version counter
# at the time of packing.
_VERSION = "version_of_original"
_IS_STALE = "is_stale"  # In a pickle.


class UnfitWeightError(ValueError):
    """The format cannot hold these values."""


@dataclass(frozen=True)
class Survey:
    """What one pass over a weight says of how it would be stored, before any memory is taken."""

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
    # The name of its device reader, as csrc/gemm/core.cuh describes one, and C++ that defines it.
    reader: ClassVar[str]
    reader_source: ClassVar[str]
    has_wgmma_kernel: ClassVar[bool] = False  # Otherwise large batches unpack it first.

    data: Tensor
    shape: tuple[int, ...]  # [rows, columns], or [groups, rows, columns].
    # The unpacked weight, if it is kept. The kernel reads it after an update that did not fit.
    original: Tensor | None = None
    dtype: torch.dtype = torch.bfloat16

    @property
    def nbytes(self) -> int:
        """The size of the buffer, any spare room included."""
        return self.data.numel()

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def groups(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @functools.cached_property
    def layout(self) -> str:
        """What a prepared launch depends on. Equal shapes share it, whatever their spare room."""
        is_whole = self.data.is_contiguous() and self.nbytes >= self.least_nbytes(*self.shape)
        return f"{type(self)} {self.shape} {self.dtype} {self.data.dtype} {is_whole}"

    @staticmethod
    @abstractmethod
    def least_nbytes(*shape: int) -> int: ...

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

    def make_room(self, found: Survey) -> None:
        """Takes or gives back memory beside `data`, where the format can. A write must follow."""
        return

    @property
    def extra_nbytes(self) -> int:
        """What `make_room` holds."""
        return 0

    def patch_sections(self) -> tuple[int, int]:
        """For the reader: the bytes at which the index and the patches start."""
        return 0, 0

    @property
    def header(self) -> Tensor:
        """As in stored.cuh: is_current, base, format and version, then the format's own."""
        return self.data[:32].view(torch.int32)

    def header_words(self, base: int) -> list[int]:
        """The header of a buffer that is current."""
        return [1, base, self.format_number, 0, 0, 0, 0, 0]

    def portable_data(self) -> Tensor:
        """The bytes to save or move, which hold no address."""
        return self.data.detach()

    def to(self: "Stored", device: torch.device | str | int) -> "Stored":
        if torch.empty(0, device=device).device == self.device:
            return self
        original = None if self.original is None else self.original.to(device)
        moved = dataclasses.replace(self, data=self.portable_data().to(device), original=original)
        moved.watch_original(is_current=not self.has_original_changed())
        return moved

    def watch_original(self, *, is_current: bool) -> None:
        if self.original is not None and not self.original.is_inference():
            setattr(self.data, _VERSION, self.original._version if is_current else -1)

    def has_original_changed(self) -> bool:
        packed_at = getattr(self.data, _VERSION, None)
        if packed_at is None or self.original is None:
            return False
        return bool(self.original._version != packed_at)

    def __getstate__(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["data"] = self.portable_data()
        if self.has_original_changed():
            fields[_IS_STALE] = True
        return fields

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        is_stale = vars(self).pop(_IS_STALE, False)
        self.watch_original(is_current=not is_stale)


Stored = TypeVar("Stored", bound=StoredWeight)
FORMATS: dict[int, type[StoredWeight]] = {}


def register(kind: type[Stored]) -> type[Stored]:
    is_taken = FORMATS.get(kind.format_number, kind) is not kind
    if kind.format_number <= PLAIN or is_taken:
        raise ValueError(f"{kind.__name__} cannot have the format number {kind.format_number}.")
    FORMATS[kind.format_number] = kind
    torch.serialization.add_safe_globals([kind])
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


def read_header(stored: StoredWeight) -> tuple[bool, int]:
    """Whether the buffer is current, and its base."""
    is_current, base, number, version = stored.header[:4].tolist()
    # The first release wrote neither a number nor a version.
    if number not in (0, stored.format_number) or not 0 <= version <= stored.layout_version:
        raise ValueError(
            f"The buffer holds version {version} of format {number}, and {type(stored).__name__} "
            f"reads format {stored.format_number} up to version {stored.layout_version}."
        )
    if version and is_current != stored.header_words(base)[0]:
        raise ValueError("This is a bare copy of a buffer that has grown. Copy the weight instead.")
    if not is_current and stored.original is None:
        raise ValueError("This packed weight was not written completely.")
    return bool(is_current), base


def unpack_bands(stored: StoredWeight) -> Iterator[tuple[tiling.Band, Tensor]]:
    """Yields the weight a band of rows at a time, decoded from what the kernel would read."""
    is_current, base = read_header(stored)
    for band, tiles in tiling.bands(stored.shape, stored.device):
        if is_current:
            yield band, stored.decode(tiles, base)[: band[-1].stop - band[-1].start]
        elif stored.original is not None:
            yield band, stored.original[band]
