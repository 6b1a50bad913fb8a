"""Times every tile that fits this GPU, and checks that all of them give the same bits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kernel_routes import tiles
from kernel_routes.autotune import tile_search, timer
from kernel_routes.autotune.decision import LEAST_GAIN
from kernel_routes.autotune.tile_search import Workload
from kernel_routes.cuda.device import gpu
from kernel_routes.kernels.gemm import gated_gemm
from kernel_routes.ops import pack
from kernel_routes.routes.gated_residual import check as gated_residual
from kernel_routes.routes.gated_residual.check import HIDDEN, RANK, STREAMS
from kernel_routes.routes.packed_linear import check as packed_linear
from kernel_routes.tiles import Gpu, Tile
from kernel_routes.validate.tensors import gaussian, served_dtype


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
        is_better = self.table > LEAST_GAIN * self.candidates[self.best]
        return f"{self.kernel}={self.best}" if is_better else None


def _microseconds(workload: Workload, tile: Tile) -> float:
    return tile_search.microseconds({"": partial(workload.run, tile)}, workload.copies)[""]


def tune(
    device: Gpu,
    kernel: str,
    tokens: int,
    workloads: Sequence[Workload],
    clock: Callable[[Workload, Tile], float] = _microseconds,
) -> Tuned:
    candidates = defaultdict[str, float](float)
    differing: list[str] = []
    for workload in workloads:
        fitting = tile_search.that_fit(device, workload.tile, tokens, range(1, 6))
        differing += tile_search.with_other_bits(workload, fitting)
        for tile in fitting:
            candidates[str(tile)] += clock(workload, tile)
    table = sum(clock(workload, workload.tile) for workload in workloads)
    return Tuned(kernel, tokens, table, dict(candidates), list(dict.fromkeys(differing)))


def _linear(device: Gpu, tokens: int, rows: int, columns: int) -> Workload:
    cuda = torch.device("cuda")
    first = pack(gaussian(rows, columns, 0.02, cuda).to(served_dtype()))
    x = gaussian(tokens, columns, 1, cuda).to(first.dtype)
    weights = tile_search.copies_of(first, timer.copies_past_l2(first.nbytes))
    return tile_search.of_linear(tiles.for_linear(device, tokens, rows, columns), x, weights)


def _gated(device: Gpu, tokens: int) -> dict[str, Workload]:
    layers = gated_residual.rotated_weights()
    cuda = torch.device("cuda")
    xn = gaussian(tokens, STREAMS * HIDDEN, 1, cuda).to(served_dtype())
    lowrank = gaussian(tokens, RANK, 1, cuda).to(served_dtype())

    def down(tile: Tile, i: int) -> Tensor:
        out = xn.new_empty((tokens, RANK))
        inject = xn.new_empty((tokens, STREAMS))
        operands = layers[i][0], xn, out, inject
        gated_gemm.prepare_down(xn.get_device(), tile, STREAMS, True, *operands)(*operands)
        return out

    def mix(tile: Tile, i: int) -> Tensor:
        out = xn.new_empty((tokens, HIDDEN))
        operands = layers[i][1], lowrank, xn, out
        gated_gemm.prepare_mix(xn.get_device(), tile, True, *operands)(*operands)
        return out

    return {
        "down": Workload(
            tiles.for_down(device, tokens, xn.shape[1], early=True), len(layers), down
        ),
        "mix": Workload(tiles.for_mix(device, tokens, RANK, STREAMS, early=True), len(layers), mix),
    }


def tune_all(token_counts: Sequence[int]) -> Iterator[Tuned]:
    device = gpu(torch.cuda.current_device())
    classes = {tiles.token_class(tokens) for tokens in token_counts or tiles.TOKEN_COUNTS}
    for tokens in sorted(classes):
        layers = [_linear(device, tokens, *shape) for shape in packed_linear.SHAPES[:-1]]
        yield tune(device, "linear", tokens, layers)
        for kernel, workload in _gated(device, tokens).items():
            yield tune(device, kernel, tokens, [workload])
