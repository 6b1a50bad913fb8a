"""Times every tile that fits this GPU, and checks that all of them give the same bits."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kernel_routes import envs, tiles
from kernel_routes.cuda.device import gpu
from kernel_routes.errors import ConfigError
from kernel_routes.kernels import gated, linear
from kernel_routes.ops import pack
from kernel_routes.routes.gated_residual import check as gated_residual
from kernel_routes.routes.gated_residual.check import HIDDEN, RANK, STREAMS
from kernel_routes.routes.packed_linear import check as packed_linear
from kernel_routes.tiles import Gpu, Tile
from kernel_routes.validate import timing
from kernel_routes.validate.tensors import gaussian, same_bits, served_dtype

_LEAST_GAIN = 1.02  # Below this, a difference is noise.


@dataclass(frozen=True)
class Workload:
    tile: Tile  # The table's.
    copies: int
    run: Callable[[Tile, int], Tensor]  # On that copy of the weights.


@dataclass(frozen=True)
class Tuned:
    kernel: str
    tokens: int
    table: float  # Microseconds, over the kernel's workloads.
    candidates: dict[str, float]
    differing: list[str]  # Tiles whose bits are not the table's.

    @property
    def best(self) -> str:
        return min(self.candidates, key=self.candidates.__getitem__)

    @property
    def setting(self) -> str | None:
        is_better = self.table > _LEAST_GAIN * self.candidates[self.best]
        return f"{self.kernel}={self.best}" if is_better else None


def _microseconds(workload: Workload, tile: Tile) -> float:
    """A model lies between the chained and the spaced time."""
    chained, spaced = timing.time_all({"": partial(workload.run, tile)}, workload.copies)
    return (chained[""] + spaced[""]) / 2


def tune(
    device: Gpu,
    kernel: str,
    tokens: int,
    workloads: Sequence[Workload],
    clock: Callable[[Workload, Tile], float] = _microseconds,
) -> Tuned:
    expected = [workload.run(workload.tile, 0) for workload in workloads]
    candidates, differing = {}, []
    for rows, stages in itertools.product(envs.TILE_ROW_COUNTS, range(1, 6)):
        with contextlib.suppress(ConfigError):  # It does not fit.
            size = envs.TileSize(rows, tokens, stages)
            pairs = [(w, tiles.resized(device, w.tile, size)) for w in workloads]
            name = str(pairs[0][1])
            found = [workload.run(tile, 0) for workload, tile in pairs]
            if not all(map(same_bits, expected, found)):
                differing.append(name)
            for out in found:  # The next tile gets this memory, and must not inherit its values.
                out.fill_(float("nan"))
            candidates[name] = sum(clock(*pair) for pair in pairs)
    return Tuned(kernel, tokens, sum(clock(w, w.tile) for w in workloads), candidates, differing)


def _linear(device: Gpu, tokens: int, rows: int, columns: int) -> Workload:
    cuda = torch.device("cuda")
    first = pack(gaussian(rows, columns, 0.02, cuda).to(served_dtype()))
    x = gaussian(tokens, columns, 1, cuda).to(first.dtype)
    copies = timing.copies_past_l2(first.nbytes)
    weights = [replace(first, data=first.data.clone()) for _ in range(copies)]
    tile = tiles.for_linear(device, tokens, rows, columns)

    def run(tile: Tile, i: int) -> Tensor:
        outs = [x.new_empty((tokens, rows))]
        linear.prepare(x.get_device(), x, [first], outs, tile)(x, [weights[i]], None, outs)
        return outs[0]

    return Workload(tile, copies, run)


def _gated(device: Gpu, tokens: int) -> dict[str, Workload]:
    layers, cuda = gated_residual.rotated_weights(), torch.device("cuda")
    xn, lowrank = (
        gaussian(tokens, n, 1, cuda).to(served_dtype()) for n in (STREAMS * HIDDEN, RANK)
    )

    def down(tile: Tile, i: int) -> Tensor:
        out, inject = xn.new_empty((tokens, RANK)), xn.new_empty((tokens, STREAMS))
        operands = layers[i][0], xn, out, inject
        gated.prepare_down(xn.get_device(), tile, STREAMS, True, *operands)(*operands)
        return out

    def mix(tile: Tile, i: int) -> Tensor:
        out = xn.new_empty((tokens, HIDDEN))
        operands = layers[i][1], lowrank, xn, out
        gated.prepare_mix(xn.get_device(), tile, True, *operands)(*operands)
        return out

    return {
        "down": Workload(
            tiles.for_down(device, tokens, xn.shape[1], early=True), len(layers), down
        ),
        "mix": Workload(tiles.for_mix(device, tokens, RANK, STREAMS, early=True), len(layers), mix),
    }


def tune_all(token_counts: Sequence[int]) -> Iterator[Tuned]:
    device = gpu(torch.cuda.current_device())
    for tokens in sorted({*map(tiles.token_class, token_counts or tiles.TOKEN_COUNTS)}):
        layers = [_linear(device, tokens, *shape) for shape in packed_linear.SHAPES[:-1]]
        yield tune(device, "linear", tokens, layers)
        for kernel, workload in _gated(device, tokens).items():
            yield tune(device, kernel, tokens, [workload])
