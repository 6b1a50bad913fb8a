"""FP13: the top 13 bits of each weight's FP16 value. docs/formats.md describes the bits."""

import math

import torch
from torch import Tensor

from kernel_routes.formats import stored, tiling
from kernel_routes.formats.stored import HEADER_BYTES, StoredWeight, Survey, UnfitWeightError
from kernel_routes.formats.tiling import LANES, PLANES

# Below 2^-14: half a step of rounding to FP16, then up to seven steps cut off.
MAX_ERROR = 7.5 * 2**-24
_PLANE_WORDS = PLANES * LANES * 4
_TILE_WORDS = _PLANE_WORDS + LANES
_BIT = 0x08
_NIBBLE_MASKS = {torch.float16: 0xF0, torch.bfloat16: 0x87}


def _unsupported_reason(band: Tensor) -> str | None:
    if not band.isfinite().all():
        return "it holds an infinity or a NaN"
    half = band.half()
    if half.isinf().any():
        return "it holds a value above 65280"
    bits = half.view(torch.int16)
    if ((bits & 0x7C00 != 0) & (bits & 7 != 0)).any():
        return "a normal value would lose a bit in FP13"
    return None


@stored.register
class Fp13Weight(StoredWeight):
    format_number = 2
    is_lossless = False
    reader = "Fp13Reader"
    reader_source = '#include "fp13.cuh"'

    @staticmethod
    def least_nbytes(*shape: int) -> int:
        return HEADER_BYTES + 4 * _TILE_WORDS * math.prod(tiling.tile_counts(*shape))

    @staticmethod
    def survey(weight: Tensor) -> Survey:
        nbytes = Fp13Weight.least_nbytes(*weight.shape)
        for band, _ in tiling.bands(weight.shape, weight.device):
            if reason := _unsupported_reason(weight[band]):
                return Survey(nbytes, UnfitWeightError(reason))
        return Survey(nbytes)

    def _sections(self) -> tuple[Tensor, Tensor]:
        """The planes, and each lane's word of single bits."""
        words = self.data[HEADER_BYTES:].view(torch.int32).view(-1, _TILE_WORDS)
        return words[:, :_PLANE_WORDS].unflatten(1, (PLANES, LANES, 4)), words[:, _PLANE_WORDS:]

    def encode(self, weight: Tensor, found: Survey) -> None:
        planes, single_bits = self._sections()
        for band, tiles in tiling.bands(self.shape, self.device):
            lanes = tiling.to_lanes(weight[band].half(), 0)
            if self.dtype == torch.float16:
                whole, rest = tiling.split_bytes(lanes)
            else:
                rest, whole = tiling.split_bytes((lanes & -0x8000) | ((lanes >> 3) & 0x0FFF))
            planes[tiles] = tiling.to_planes(whole, rest & _NIBBLE_MASKS[self.dtype])
            groups = (rest & _BIT).view(torch.int32).unbind(-1)
            rotated = [tiling.rotate_left(group, -i) for i, group in enumerate(groups)]
            single_bits[tiles] = torch.stack(rotated).sum(0, dtype=torch.int32)

    def decode(self, tiles: slice, base: int) -> Tensor:
        planes, single_bits = self._sections()
        whole, rest = tiling.from_planes(planes[tiles], _NIBBLE_MASKS[self.dtype])
        groups = [tiling.rotate_left(single_bits[tiles], i) for i in range(8)]
        rest |= torch.stack(groups, dim=-1).view(torch.uint8) & _BIT
        if self.dtype == torch.float16:
            lanes = tiling.merge_bytes(whole, rest)
        else:
            lanes = tiling.merge_bytes(rest, whole)
            lanes = (lanes & -0x8000) | (lanes << 3)
        return tiling.from_lanes(lanes, self.shape[-1]).view(torch.float16).to(self.dtype)
