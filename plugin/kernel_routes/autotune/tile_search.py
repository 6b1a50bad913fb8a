"""Trying tiles, for start-up and for `bench --tune` alike."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from kernel_routes import envs, tiles
from kernel_routes.autotune import timer
from kernel_routes.cuda import device as devices
from kernel_routes.errors import ConfigError
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import decode_gemm
from kernel_routes.tiles import Gpu, Tile
from kernel_routes.validate.tensors import same_bits

_LEAST_MICROSECONDS = 0.01  # Taking the spacer's time off can leave nothing, or less.


@dataclass(frozen=True)
class Workload:
    tile: Tile  # The table's.
    copies: int
    run: Callable[[Tile, int], Tensor]  # On that copy of the weights.


def microseconds(
    calls: Mapping[str, timer.Call], copies: int, least_calls: int = 32
) -> dict[str, float]:
    """A model lies between the chained and the spaced time."""
    chained, spaced = timer.time_all(calls, copies, least_calls)
    return {name: max(_LEAST_MICROSECONDS, (chained[name] + spaced[name]) / 2) for name in calls}


def that_fit(gpu: Gpu, like: Tile, tokens: int, stages: Iterable[int]) -> list[Tile]:
    found = []
    for rows, count in itertools.product(envs.TILE_ROW_COUNTS, stages):
        with contextlib.suppress(ConfigError):
            found.append(tiles.resized(gpu, like, envs.TileSize(rows, tokens, count)))
    return found


def with_other_bits(workload: Workload, candidates: Iterable[Tile]) -> list[str]:
    expected, differing = workload.run(workload.tile, 0), []
    for tile in candidates:
        found = workload.run(tile, 0)
        differing += [] if same_bits(expected, found) else [str(tile)]
        found.fill_(float("nan"))  # The next tile gets this memory, and must not inherit values.
    return differing


def copies_of(first: StoredWeight, count: int) -> list[StoredWeight]:
    return [first, *(replace(first, data=first.data.clone()) for _ in range(count - 1))]


def of_linear(tile: Tile, x: Tensor, weights: Sequence[StoredWeight]) -> Workload:
    device, shape = devices.index_of(x), (len(x), weights[0].shape[0])
    assert device is not None

    @cache
    def prepared(tile: Tile) -> decode_gemm.Fill:
        return decode_gemm.prepare(device, x, weights[:1], [x.new_empty(shape)], tile)

    def run(tile: Tile, i: int) -> Tensor:
        prepared(tile)(x, [weights[i]], None, [out := x.new_empty(shape)])
        return out

    return Workload(tile, len(weights), run)
