"""The bits of the packed format, for a band of whole tiles. docs/format.md describes them."""

import torch
from torch import Tensor

TILE_ROWS = 16
TILE_COLUMNS = 64
LANES = 32
PLANES = 3
WINDOW = 8  # A code's three offset bits span this many values of the high byte.

_CODE_MASK = 0x87878787 - 2**32
_PATCH_MASK = 0x78787878


def choose_base(sample: Tensor) -> int:
    """The start of the window of high bytes that holds most of the sample's values."""
    magnitudes = sample.view(torch.int16).flatten() & 0x7FFF
    # Zeros escape from any useful window, so they get no vote.
    counts = torch.bincount(magnitudes[magnitudes != 0] >> 8, minlength=128)
    return int(counts.unfold(0, WINDOW, 1).sum(1).argmax())


def to_lanes(band: Tensor, base: int) -> Tensor:
    """BF16 [rows, columns] -> int16 [tiles, lanes, 32], in the tensor cores' operand order."""
    rows, columns = band.shape
    padding = (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS)
    # The filler is finite and no escape; it meets only zeros or unstored rows.
    bits = torch.nn.functional.pad(band.view(torch.int16), padding, value=base << 8)
    # Dimensions: row tile, row half, row, column tile, step, column half, column pair.
    pairs = bits.flatten().view(torch.int32).view(-1, 2, 8, bits.shape[1] // TILE_COLUMNS, 4, 2, 4)
    return pairs.permute(0, 3, 2, 6, 4, 5, 1).reshape(-1, LANES, 16).view(torch.int16)


def from_lanes(lanes: Tensor, column_tiles: int) -> Tensor:
    """The inverse of to_lanes, with the padding left on."""
    pairs = lanes.view(torch.int32).view(-1, column_tiles, 8, 4, 4, 2, 2)
    band = pairs.permute(0, 6, 2, 1, 4, 5, 3).reshape(-1, column_tiles * TILE_COLUMNS // 2)
    return band.view(torch.bfloat16)


def _high_bytes(lanes: Tensor) -> Tensor:
    return (lanes >> 8).to(torch.uint8)


def escaping_lanes(lanes: Tensor, base: int) -> Tensor:
    """bool [tiles, lanes]: which lanes hold a value outside the window."""
    return ((_high_bytes(lanes) - base) & 0x7F).amax(-1) >= WINDOW


def _merge_halves(nibbles: Tensor) -> Tensor:
    """Eight bytes with four bits in use -> one word; the second four are rotated into the gaps."""
    first, second = nibbles.view(torch.int32).unflatten(-1, (4, 2)).unbind(-1)
    return torch.bitwise_or(first, ((second >> 4) & 0x0FFFFFFF) | (second << 28))


def _split_halves(words: Tensor, mask: int) -> Tensor:
    rotated = (words << 4) | ((words >> 28) & 0xF)
    return (torch.stack((words, rotated), dim=-1) & mask).flatten(-2).view(torch.uint8)


def encode(lanes: Tensor, base: int, escaping: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int32 tiles [tiles, planes, lanes, 4] and the escaping lanes' patches [n, 4]."""
    high = _high_bytes(lanes)
    codes = (high & 0x80) | ((high - base) & (WINDOW - 1))
    low = lanes.to(torch.uint8).view(torch.int32)
    tiles = torch.stack((low[..., :4], low[..., 4:], _merge_halves(codes)), dim=1)
    where = escaping.nonzero(as_tuple=True)
    return tiles, _merge_halves((codes[where] + base) ^ high[where])


def decode(tiles: Tensor, base: int, escaping: Tensor, patches: Tensor) -> Tensor:
    """The inverse of encode."""
    high = _split_halves(tiles[:, 2], _CODE_MASK) + base
    high[escaping.nonzero(as_tuple=True)] ^= _split_halves(patches, _PATCH_MASK)
    low = torch.cat((tiles[:, 0], tiles[:, 1]), dim=-1).view(torch.uint8)
    return (high.to(torch.int16) << 8) | low


def lane_masks(escaping: Tensor) -> Tensor:
    """bool [tiles, lanes] -> int32 [tiles], a bit for each lane."""
    shifts = torch.arange(LANES, device=escaping.device)
    return (escaping.long() << shifts).sum(-1).to(torch.int32)


def lanes_of_masks(masks: Tensor) -> Tensor:
    shifts = torch.arange(LANES, dtype=torch.int32, device=masks.device)
    return ((masks[:, None] >> shifts) & 1).bool()
