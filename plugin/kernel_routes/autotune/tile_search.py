"""Times candidate tiles, for calibration and for `bench --tune`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from kernel_routes import envs, tiles
from kernel_routes.autotune import timer
from kernel_routes.cuda import device as devices
from kernel_routes.errors import ConfigError
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import decode_gemm
from kernel_routes.tiles import Gpu, Tile

_LEAST_MICROSECONDS = 0.01  # Taking the spacer's time off can leave nothing, or less.


@dataclass(frozen=True)
class Workload:
    tile: Tile  # The one from the tile table.
    copies: int
    run: Callable[[Tile, int], Tensor]  # Takes the index of the copy of the weights to use.


def microseconds(
    calls: Mapping[str, timer.Call], copies: int, least_calls: int = 32
) -> dict[str, float]:
    """The mean of the times with and without PDL overlap, since a model's lies between them."""
    with_overlap, without_overlap = timer.time_all(calls, copies, least_calls)
    means = {name: (with_overlap[name] + without_overlap[name]) / 2 for name in calls}
    return {name: max(_LEAST_MICROSECONDS, mean) for name, mean in means.items()}


def that_fit(gpu: Gpu, like: Tile, tokens: int, stages: Iterable[int]) -> list[Tile]:
    found = []
    for rows, count in itertools.product(envs.TILE_ROW_COUNTS, stages):
        with contextlib.suppress(ConfigError):
            found.append(tiles.resized(gpu, like, envs.TileSize(rows, tokens, count)))
    return found


def with_other_bits(workload: Workload, candidates: Iterable[Tile]) -> list[str]:
    """The names of the candidates whose output differs from that of the workload's own tile."""
    expected = workload.run(workload.tile, 0)
    differing = []
    for tile in candidates:
        found = workload.run(tile, 0)
        if not torch.equal(expected.view(torch.int16), found.view(torch.int16)):
            differing.append(str(tile))
        found.fill_(float("nan"))  # The next tile gets this memory, and must not inherit values.
    return differing


def copies_of(first: StoredWeight, count: int) -> list[StoredWeight]:
    return [first, *(replace(first, data=first.data.clone()) for _ in range(count - 1))]


def of_linear(tile: Tile, x: Tensor, weights: Sequence[StoredWeight]) -> Workload:
    device = devices.index_of(x)
    assert device is not None
    shape = (len(x), weights[0].shape[0])

    @cache
    def prepared(tile: Tile) -> decode_gemm.Fill:
        return decode_gemm.prepare(device, x, weights[:1], [x.new_empty(shape)], tile)

    def run(tile: Tile, i: int) -> Tensor:
        fill = prepared(tile)
        out = x.new_empty(shape)
        fill(x, [weights[i]], None, [out])
        return out

    return Workload(tile, len(weights), run)
