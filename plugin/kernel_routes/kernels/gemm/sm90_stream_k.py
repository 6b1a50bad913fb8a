"""How csrc/gemm/sm90_stream_k.cuh shares out a GEMM's tiles, and the workspace that it needs."""

import ctypes
import enum
from ctypes import c_uint
from typing import NamedTuple

from kernel_routes.tiles import ceil_div

# A larger team would leave too many multiprocessors over.
LARGEST_TEAM = 6
# Each piece costs a pass over the tile's sums, which a shorter one does not repay.
_LEAST_SHARE = 8


class Cut(enum.Enum):
    """Which tiles are shared out by K, where the last wave of tiles would be partly empty."""

    NONE = enum.auto()
    LAST_WAVE = enum.auto()
    TWO_WAVES = enum.auto()  # With a whole wave too, no tile has more than two pieces.
    HALVES = enum.auto()  # The last wave's tiles are halved, which keeps a tree's order.


class Shares(NamedTuple):
    """The fields of the kernel's struct, and the grid."""

    tiles: int
    stages: int
    team: int
    cut_tiles: int
    share: int
    blocks: int

    @property
    def whole_tiles(self) -> int:
        return self.tiles - self.cut_tiles * self.team

    @property
    def places(self) -> int:
        """How many pieces the workspace holds."""
        return self.cut_tiles * self.team + self.blocks if self.cut_tiles else 0


class SharesStruct(ctypes.Structure):
    _fields_ = tuple((name, c_uint) for name in Shares._fields[:-1])


def share_out(
    multiprocessors: int, token_tiles: int, row_blocks: int, stages: int, cut: Cut
) -> Shares:
    tiles = token_tiles * row_blocks
    uncut = Shares(tiles, stages, 1, 0, 1, min(tiles, multiprocessors))
    has_teams = cut is not Cut.HALVES and token_tiles <= min(LARGEST_TEAM, multiprocessors)
    team = token_tiles if has_teams else 1
    teams = multiprocessors // team
    cut_tiles = tiles // team % teams
    if cut is Cut.NONE or not cut_tiles:
        return uncut
    if cut is Cut.HALVES:
        if 2 * cut_tiles > teams:
            return uncut
        share = stages // 2
    else:
        if cut is Cut.TWO_WAVES:
            cut_tiles = min(tiles // team, cut_tiles + teams)
        share = max(ceil_div(cut_tiles * stages, teams), min(stages, _LEAST_SHARE))
    if cut_tiles * team == tiles:
        teams = ceil_div(cut_tiles * stages, share)
    return Shares(tiles, stages, team, cut_tiles, share, teams * team)
