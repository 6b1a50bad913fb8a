"""BF16 values in about 12.2 bits each, with nothing lost. docs/formats.md describes the bits."""

import dataclasses
import functools
import struct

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


def choose_base(weight: Tensor) -> int:
    """The start of the window of high bytes that holds most of a sample of the values."""
    sample = weight.flatten(0, -2)[:: ceil_div(weight.numel(), _SAMPLE_WEIGHTS)]
    high_bytes = sample.bfloat16().reshape(-1).contiguous().view(torch.uint8)[1::2]
    counts = torch.bincount(high_bytes & 0x7F, minlength=128).tolist()
    counts[0] = 0  # Zeros escape from any useful window, so they get no vote.
    return max(range(129 - _WINDOW), key=lambda base: sum(counts[base : base + _WINDOW]))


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
    layout_version = 1  # That of a buffer whose patches have moved out.
    is_lossless = True
    has_wgmma_kernel = True
    reader = "PackedReader"
    reader_source = '#include "packed.cuh"'

    @staticmethod
    def least_nbytes(*shape: int) -> int:
        return layout_of(*shape).nbytes(0)

    @staticmethod
    def survey(weight: Tensor) -> Survey:
        bands = [weight[band] for band, _ in tiling.bands(weight.shape, weight.device)]
        if weight.dtype == torch.float16 and not all(map(_came_from_bf16, bands)):
            reason = "its FP16 values were not cast from BF16, so they do not pack"
            return Survey(weight.nbytes, UnfitWeightError(reason))
        base = choose_base(weight)
        high_bytes = (_bytes_by_lane(band, base)[0] for band in bands)
        count = int(sum(_escaping_lanes(high, base).sum() for high in high_bytes))
        return Survey(layout_of(*weight.shape).nbytes(count), base=base, patch_count=count)

    def patch_sections(self) -> tuple[int, int]:
        return layout_of(*self.shape).index_start, layout_of(*self.shape).patch_start

    @property
    def _moved_patches(self) -> Tensor | None:
        """The patches, if they outgrew the buffer. Ops pass `data` alone, so it holds them."""
        return getattr(self.data, "moved_patches", None)

    @property
    def extra_nbytes(self) -> int:
        return 0 if self._moved_patches is None else self._moved_patches.nbytes

    def make_room(self, found: Survey) -> None:
        layout = layout_of(*self.shape)
        block = self._moved_patches
        needed = layout.nbytes(found.patch_count) - layout.patch_start
        if found.patch_count <= layout.patch_capacity(self.nbytes):
            block = None
        elif block is None or not found.patch_count * PATCH_BYTES <= len(block) <= 2 * needed:
            block = self.data.new_empty(needed)
        if block is not self._moved_patches:
            self.header.zero_()
            vars(self.data)["moved_patches"] = block

    def header_words(self, base: int) -> list[int]:
        if self._moved_patches is None:
            return super().header_words(base)
        tag = (self.data.data_ptr() // 16 | 1) % 2**32  # As csrc/formats/packed.cuh explains.
        address = self._moved_patches.data_ptr()
        capacity = len(self._moved_patches) // PATCH_BYTES
        header = struct.pack("<4I2Q", tag, base, self.format_number, 1, address, capacity)
        return list(struct.unpack("<8i", header))

    def portable_data(self) -> Tensor:
        if self._moved_patches is None:
            return super().portable_data()
        data = torch.cat((self.data[: layout_of(*self.shape).patch_start], self._moved_patches))
        whole = dataclasses.replace(self, data=data)
        whole.header.copy_(torch.tensor(whole.header_words(int(self.header[1]))))
        return data

    def refusal(self, found: Survey) -> UnfitWeightError | None:
        capacity = len(self.sections()[2])
        if found.patch_count <= capacity:
            return found.refusal
        return PatchOverflowError(
            f"it has more escapes than were reserved: {found.patch_count} patches, "
            f"with room for {capacity}"
        )

    def sections(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tiles, the index and the patches."""
        layout = layout_of(*self.shape)
        data = self.data
        patches = data[layout.patch_start :] if self._moved_patches is None else self._moved_patches
        return (
            data[HEADER_BYTES : layout.index_start].view(torch.int32).view(-1, PLANES, LANES, 4),
            data[layout.index_start : layout.index_end].view(torch.int32).view(-1, 2),
            patches.view(torch.int32).view(-1, 4),
        )

    def encode(self, weight: Tensor, found: Survey) -> None:
        planes, index, patches = self.sections()
        shifts = torch.arange(LANES, device=self.device)
        base = found.base
        written = 0
        for band, tiles in tiling.bands(self.shape, self.device):
            high, low = _bytes_by_lane(weight[band], base)
            codes = (high & 0x80) | ((high - base) & (_WINDOW - 1))
            planes[tiles] = tiling.to_planes(low, codes)
            escaping = _escaping_lanes(high, base)
            counts = escaping.sum(-1)
            where = escaping.nonzero(as_tuple=True)
            index[tiles, 0] = (escaping.long() << shifts).sum(-1).to(torch.int32)
            index[tiles, 1] = counts.cumsum(0) - counts + written
            new = tiling.merge_nibbles((codes[where] + base) ^ high[where])
            patches[written : written + len(new)] = new
            written += len(new)

    def decode(self, tiles: slice, base: int) -> Tensor:
        planes, index, patches = self.sections()
        shifts = torch.arange(LANES, dtype=torch.int32, device=self.device)
        escaping = ((index[tiles, :1] >> shifts) & 1).bool()
        places = index[tiles, 1:] + escaping.cumsum(-1) - 1
        low, codes = tiling.from_planes(planes[tiles], _CODE_MASK)
        high = codes + base
        patched = escaping.nonzero(as_tuple=True)
        high[patched] ^= tiling.split_nibbles(patches[places[escaping]], _PATCH_MASK)
        band = tiling.from_lanes(tiling.merge_bytes(high, low), self.shape[-1])
        return band.view(torch.bfloat16).to(self.dtype)
