"""BF16 values in about 12.2 bits each, with nothing lost. docs/formats.md describes the bits."""

import dataclasses
import functools

import torch
from torch import Tensor

from kernel_routes.formats import stored, tiling
from kernel_routes.formats.stored import HEADER_BYTES, StoredWeight, Survey, UnfitWeightError
from kernel_routes.formats.tiling import LANES, PLANES
from kernel_routes.tiles import ceil_div

TILE_BYTES = PLANES * LANES * 16
INDEX_BYTES = 8
PATCH_BYTES = 16
_WINDOW = 8  # A code's three offset bits span this many values of the high byte.
_CODE_MASK = 0x87
_PATCH_MASK = 0x78
# Room for updates: one lane in 48 may gain an escape. Trained weights have about one in 200.
_LANES_PER_SPARE_PATCH = 48
_LANES_PER_UNKNOWN_PATCH = 16
_SAMPLE_WEIGHTS = 1 << 20


class PatchOverflowError(UnfitWeightError):
    """An update has more escapes than the packed weight has room for."""


class Layout:
    """Where the sections of a packed buffer start, in bytes. Patches fill what is left."""

    def __init__(self, *shape: int) -> None:
        row_tiles, column_tiles = tiling.tile_counts(*shape)
        self.tiles = row_tiles * column_tiles
        self.index_start = HEADER_BYTES + self.tiles * TILE_BYTES
        self.index_end = self.index_start + self.tiles * INDEX_BYTES
        self.patch_start = ceil_div(self.index_end, PATCH_BYTES) * PATCH_BYTES

    def nbytes(self, patch_count: int) -> int:
        lanes = self.tiles * LANES
        capacity = min(lanes, patch_count + ceil_div(lanes, _LANES_PER_SPARE_PATCH))
        return self.patch_start + capacity * PATCH_BYTES

    def patch_capacity(self, nbytes: int) -> int:
        return (nbytes - self.patch_start) // PATCH_BYTES


layout_of = functools.cache(Layout)


def _choose_base(sample: Tensor) -> int:
    """The start of the window of high bytes that holds most of the sample's values."""
    magnitudes = sample.bfloat16().view(torch.int16).flatten() & 0x7FFF
    # Zeros escape from any useful window, so they get no vote.
    counts = torch.bincount(magnitudes[magnitudes != 0] >> 8, minlength=128)
    return int(counts.unfold(0, _WINDOW, 1).sum(1).argmax())


def _bytes_by_lane(band: Tensor, base: int) -> tuple[Tensor, Tensor]:
    # The filler is finite and no escape; it meets only zeros or unstored rows.
    return tiling.split_bytes(tiling.to_lanes(band.bfloat16(), base << 8))


def _escaping_lanes(high: Tensor, base: int) -> Tensor:
    """bool [tiles, lanes]: which lanes hold a value outside the window."""
    return ((high - base) & 0x7F).amax(-1) >= _WINDOW


def _came_from_bf16(band: Tensor) -> bool:
    return torch.equal(band.bfloat16().half().view(torch.int16), band.view(torch.int16))


@stored.register
class PackedWeight(StoredWeight):
    format_number = 1
    is_lossless = has_wgmma_kernel = True
    reader, reader_source = "PackedReader", '#include "packed.cuh"'

    @staticmethod
    def least_nbytes(*shape: int) -> int:
        return layout_of(*shape).nbytes(0)

    @staticmethod
    def survey(weight: Tensor) -> Survey:
        bands = [weight[band] for band, _ in tiling.bands(weight.shape, weight.device)]
        if weight.dtype == torch.float16 and not all(map(_came_from_bf16, bands)):
            reason = "its FP16 values were not cast from BF16, so they do not pack"
            return Survey(weight.nbytes, UnfitWeightError(reason))
        base = _choose_base(weight.flatten(0, -2)[:: ceil_div(weight.numel(), _SAMPLE_WEIGHTS)])
        count = int(sum(_escaping_lanes(_bytes_by_lane(b, base)[0], base).sum() for b in bands))
        return Survey(layout_of(*weight.shape).nbytes(count), base=base, patch_count=count)

    @classmethod
    def survey_dummy(cls, weight: Tensor) -> Survey:
        found, layout = cls.survey(weight), layout_of(*weight.shape)
        patches = found.patch_count + layout.tiles * LANES // _LANES_PER_UNKNOWN_PATCH
        return dataclasses.replace(found, nbytes=layout.nbytes(patches))

    def patch_sections(self) -> tuple[int, int]:
        return layout_of(*self.shape).index_start, layout_of(*self.shape).patch_start

    def refusal(self, found: Survey) -> UnfitWeightError | None:
        capacity = layout_of(*self.shape).patch_capacity(self.nbytes)
        if found.patch_count <= capacity:
            return found.refusal
        return PatchOverflowError(
            f"it has more escapes than were reserved: {found.patch_count} patches, "
            f"with room for {capacity}"
        )

    def _sections(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tiles, the index and the patches."""
        layout, data = layout_of(*self.shape), self.data
        return (
            data[HEADER_BYTES : layout.index_start].view(torch.int32).view(-1, PLANES, LANES, 4),
            data[layout.index_start : layout.index_end].view(torch.int32).view(-1, 2),
            data[layout.patch_start :].view(torch.int32).view(-1, 4),
        )

    def encode(self, weight: Tensor, found: Survey) -> None:
        planes, index, patches = self._sections()
        shifts, base, written = torch.arange(LANES, device=self.device), found.base, 0
        for band, tiles in tiling.bands(self.shape, self.device):
            high, low = _bytes_by_lane(weight[band], base)
            codes = (high & 0x80) | ((high - base) & (_WINDOW - 1))
            planes[tiles] = tiling.to_planes(low, codes)
            escaping = _escaping_lanes(high, base)
            counts, where = escaping.sum(-1), escaping.nonzero(as_tuple=True)
            index[tiles, 0] = (escaping.long() << shifts).sum(-1).to(torch.int32)
            index[tiles, 1] = counts.cumsum(0) - counts + written
            new = tiling.merge_nibbles((codes[where] + base) ^ high[where])
            patches[written : written + len(new)] = new
            written += len(new)

    def decode(self, tiles: slice, base: int) -> Tensor:
        planes, index, patches = self._sections()
        shifts = torch.arange(LANES, dtype=torch.int32, device=self.device)
        escaping = ((index[tiles, :1] >> shifts) & 1).bool()
        places = index[tiles, 1:] + escaping.cumsum(-1) - 1
        low, codes = tiling.from_planes(planes[tiles], _CODE_MASK)
        high = codes + base
        mended = escaping.nonzero(as_tuple=True)
        high[mended] ^= tiling.split_nibbles(patches[places[escaping]], _PATCH_MASK)
        band = tiling.from_lanes(tiling.join_bytes(high, low), self.shape[-1])
        return band.view(torch.bfloat16).to(self.dtype)


def pack(weight: Tensor, *, keep_original: bool = False) -> PackedWeight:
    """Packs any BF16 matrix or stack of matrices, or an FP16 one that was cast from BF16.

    With `keep_original`, the result refers to `weight` as well.
    """
    return stored.store(PackedWeight, weight, keep_original=keep_original)
