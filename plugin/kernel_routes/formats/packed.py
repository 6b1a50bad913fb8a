"""BF16 weights in about 12.2 bits each, with nothing lost."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kernel_routes.formats import packed_codec as codec
from kernel_routes.formats.packed_codec import LANES, PLANES, TILE_COLUMNS, TILE_ROWS

HEADER_BYTES = 128
TILE_BYTES = PLANES * LANES * 16
INDEX_BYTES = 8
PATCH_BYTES = 16
# Room for updates: one lane in 48 may gain an escape. Trained weights have about one in 200.
_LANES_PER_SPARE_PATCH = 48
_SAMPLE_WEIGHTS = 1 << 20
# Bands bound the temporary memory. The CPU's fit its cache; the GPU's hide the launches.
_CPU_BAND_WEIGHTS = 1 << 20
_GPU_BAND_WEIGHTS = 1 << 23


class PatchOverflowError(ValueError):
    """An update has more escapes than the packed weight has room for."""


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Layout:
    """Where the sections of a packed buffer start, in bytes. Patches fill what is left."""

    def __init__(self, rows: int, columns: int) -> None:
        self.row_tiles = _ceil_div(rows, TILE_ROWS)
        self.column_tiles = _ceil_div(columns, TILE_COLUMNS)
        self.tiles = self.row_tiles * self.column_tiles
        self.index_start = HEADER_BYTES + self.tiles * TILE_BYTES
        index_end = self.index_start + self.tiles * INDEX_BYTES
        self.patch_start = _ceil_div(index_end, PATCH_BYTES) * PATCH_BYTES

    def nbytes(self, patch_count: int) -> int:
        lanes = self.tiles * LANES
        capacity = min(lanes, patch_count + _ceil_div(lanes, _LANES_PER_SPARE_PATCH))
        return self.patch_start + capacity * PATCH_BYTES

    def patch_capacity(self, nbytes: int) -> int:
        return (nbytes - self.patch_start) // PATCH_BYTES


layout_of = functools.cache(Layout)


@dataclass(frozen=True)
class Survey:
    """What one pass over a weight says of its packed form, before any memory is taken."""

    base: int
    patch_count: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """All that can change with the values lives in `data`, so a CUDA graph survives `repack`."""

    data: Tensor
    shape: tuple[int, int]
    # If kept, what the kernel reads after an update whose escapes did not fit.
    original: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The size of the packed form, spare room for escapes included."""
        return self.data.numel()

    @property
    def device(self) -> torch.device:
        return self.data.device


class _Sections:
    """Typed views of a packed buffer."""

    def __init__(self, packed: PackedWeight) -> None:
        self.layout = layout = layout_of(*packed.shape)
        words = packed.data.view(torch.int32)
        index_start, patch_start = layout.index_start // 4, layout.patch_start // 4
        self.header = words[:2]  # is_current, base
        self.tiles = words[HEADER_BYTES // 4 : index_start].view(-1, PLANES, LANES, 4)
        self.index = words[index_start : index_start + 2 * layout.tiles].view(-1, 2)
        self.patches = words[patch_start:].view(-1, 4)


def _bands(shape: tuple[int, ...], device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Splits a matrix into bands of whole tile rows; yields each one's rows and tiles."""
    layout = layout_of(*shape)
    weights = _CPU_BAND_WEIGHTS if device.type == "cpu" else _GPU_BAND_WEIGHTS
    step = max(1, weights // (TILE_ROWS * shape[1]))
    for start in range(0, layout.row_tiles, step):
        end = start + step
        yield (
            slice(start * TILE_ROWS, min(end * TILE_ROWS, shape[0])),
            slice(start * layout.column_tiles, end * layout.column_tiles),
        )


def require_packed(packed: object) -> None:
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must come from pack(), and is a {type(packed).__name__}.")


def survey(weight: Tensor) -> Survey:
    if not isinstance(weight, Tensor):
        raise TypeError(f"A weight must be a tensor, not a {type(weight).__name__}.")
    if weight.dtype != torch.bfloat16:
        raise TypeError(f"Only bfloat16 weights can be packed, not {weight.dtype}.")
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"A weight must be a non-empty matrix, not of shape {list(weight.shape)}.")
    weight = weight.detach()
    base = codec.choose_base(weight[:: _ceil_div(weight.numel(), _SAMPLE_WEIGHTS)])
    patch_count = int(
        sum(
            codec.escaping_lanes(codec.to_lanes(weight[rows], base), base).sum()
            for rows, _ in _bands(weight.shape, weight.device)
        )
    )
    return Survey(base, patch_count, layout_of(*weight.shape).nbytes(patch_count))


def allocate(weight: Tensor, found: Survey, *, keep_original: bool) -> PackedWeight:
    """An empty packed weight for `write`. Apart from `pack`, so that callers can pick the pool."""
    if keep_original and weight.stride(1) != 1:
        raise ValueError("An original that is kept must have contiguous rows.")
    data = torch.zeros(found.nbytes, dtype=torch.uint8, device=weight.device)
    rows, columns = weight.shape
    return PackedWeight(data, (rows, columns), weight.detach() if keep_original else None)


def write(packed: PackedWeight, weight: Tensor, found: Survey) -> None:
    sections, weight = _Sections(packed), weight.detach()
    # Should this be interrupted, the original is read and not half a copy.
    sections.header.zero_()
    written = 0
    for rows, tiles in _bands(packed.shape, packed.device):
        lanes = codec.to_lanes(weight[rows], found.base)
        escaping = codec.escaping_lanes(lanes, found.base)
        sections.tiles[tiles], patches = codec.encode(lanes, found.base, escaping)
        counts = escaping.sum(-1)
        sections.index[tiles, 0] = codec.lane_masks(escaping)
        sections.index[tiles, 1] = counts.cumsum(0) - counts + written
        sections.patches[written : written + len(patches)] = patches
        written += len(patches)
    _set_header(sections, 1, found.base)


def _set_header(sections: _Sections, *words: int) -> None:
    # A blocking copy: kernels read a packed weight without waiting for their predecessor.
    sections.header.copy_(torch.tensor(words, dtype=torch.int32, device="cpu"))


def pack(weight: Tensor, *, keep_original: bool = False) -> PackedWeight:
    """Packs any BF16 matrix. With `keep_original`, the result refers to `weight` as well."""
    found = survey(weight)
    packed = allocate(weight, found, keep_original=keep_original)
    write(packed, weight, found)
    return packed


def repack(packed: PackedWeight, weight: Tensor) -> bool:
    """Puts new values in place, in the kept original too, and says whether their escapes fit.

    If they do not, products read the original until a later update fits. With no original,
    PatchOverflowError is raised and the old values stay whole.
    """
    require_packed(packed)
    found, sections = survey(weight), _Sections(packed)
    if tuple(weight.shape) != packed.shape or weight.device != packed.device:
        raise ValueError(
            f"The update is {list(weight.shape)} on {weight.device}, "
            f"but the packed weight is {list(packed.shape)} on {packed.device}."
        )
    fits = found.patch_count <= len(sections.patches)
    if packed.original is None:
        if not fits:
            raise PatchOverflowError(
                f"The update needs {found.patch_count} patches and there is room for "
                f"{len(sections.patches)}. Pack it anew, or pack with keep_original=True."
            )
    elif not packed.original.is_set_to(weight):
        packed.original.copy_(weight.detach())
    if fits:
        write(packed, weight, found)
    else:
        _set_header(sections, 0, 0)
    return fits


def unpack_bands(packed: PackedWeight) -> Iterator[tuple[slice, Tensor]]:
    """Yields the weight a band of rows at a time, decoded from what the kernel would read."""
    sections = _Sections(packed)
    is_current, base = sections.header.tolist()
    for rows, tiles in _bands(packed.shape, packed.device):
        if is_current:
            escaping = codec.lanes_of_masks(sections.index[tiles, 0])
            places = sections.index[tiles, 1:] + escaping.cumsum(-1) - 1
            patches = sections.patches[places[escaping]]
            lanes = codec.decode(sections.tiles[tiles], base, escaping, patches)
            band = codec.from_lanes(lanes, sections.layout.column_tiles)
            yield rows, band[: rows.stop - rows.start, : packed.shape[1]]
        elif packed.original is not None:
            yield rows, packed.original[rows]
        else:
            raise ValueError("This packed weight was not written completely.")


def unpack(packed: PackedWeight) -> Tensor:
    """The weight that was packed, bit for bit."""
    require_packed(packed)
    weight = torch.empty(packed.shape, dtype=torch.bfloat16, device=packed.device)
    for rows, band in unpack_bands(packed):
        weight[rows] = band
    return weight
