"""packed-linear against the engine's own linear method, on a scratch layer of one shape."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes import envs, tiles
from kernel_routes.autotune import scratch, self_check, tile_search, timer
from kernel_routes.autotune.benchmark import Benchmark, Case
from kernel_routes.autotune.decision import DEFAULT, STOCK
from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import decode_gemm, heuristics, runtime
from kernel_routes.ops import pack, packed_linear
from kernel_routes.tiles import Gpu, Tile

Shape = tuple[int, int]
_DTYPE = torch.bfloat16
_UNPACK = "unpack"  # Timed in place of a tile at larger batches: unpacking, then a plain GEMM.
_LARGER_BATCHES = {"cuda": (128, 512), "cpu": ()}
_MOST_WEIGHTS = 1 << 27  # A head is cut to this many, which still fill any GPU.


# For a head that is torch's own embedding, and so has no method.
_BY_TORCH = SimpleNamespace(
    process_weights_after_loading=lambda layer: None,
    apply=lambda layer, x, bias: nn.functional.linear(x, layer.weight, bias),
)


def label(shape: Sequence[int]) -> str:
    return f"{shape[0]} x {shape[1]}"


def candidates(gpu: Gpu, tokens: int, shape: Shape) -> list[Tile]:
    """The tile in force, and then those worth compiling within a start's budget."""
    first = tiles.in_force(gpu, "linear", tokens, tiles.table_for_linear(gpu, tokens, *shape))
    if tiles.forced_size("linear", tokens):
        return [first]
    rings = tile_search.that_fit(gpu, first, tokens, range(2, 5))
    with_a_ring = {tile.rows for tile in rings}
    # Where no ring of two stages fits, more rows may still repay the wait.
    without = [
        t for t in tile_search.that_fit(gpu, first, tokens, [1]) if t.rows not in with_a_ring
    ]
    return list(dict.fromkeys([first, *rings, *without[:1]]))


def kernel_specs(gpu: Gpu, shape: Shape) -> list[KernelSpec]:
    found = (tile for tokens in tiles.TOKEN_COUNTS for tile in candidates(gpu, tokens, shape))
    return [decode_gemm.kernel_spec(tile, _DTYPE, PackedWeight, 1, aligned=True) for tile in found]


def _stock_layer(method: Any, weight: Tensor) -> nn.Module:
    """The method may choose a kernel for it, as it does after loading."""
    layer = nn.Module()
    layer.register_parameter("weight", nn.Parameter(weight, requires_grad=False))
    layer.register_parameter("bias", None)
    method.process_weights_after_loading(layer)
    return layer


def _by_choice(
    device: int, x: Tensor, packed: Sequence[StoredWeight], choice: heuristics.Fallback | None
) -> timer.Call:
    out = x.new_empty((len(x), packed[0].shape[0]))
    fill = runtime.prepare(device, heuristics.Gemm(x, packed[:1], [out], None), choice)

    def run(i: int) -> Tensor:
        fill(x, [packed[i]], None, [out])
        return out

    return run


def _ours(shape: Shape, x: Tensor, packed: Sequence[StoredWeight]) -> dict[str, timer.Call]:
    index = devices.index_of(x)
    if index is None:
        return {DEFAULT: lambda i: packed_linear(x, packed[i])}
    if len(x) > tiles.MAX_DECODE_TOKENS:
        choices = {DEFAULT: None, _UNPACK: heuristics.Fallback.UNPACK}
        return {name: _by_choice(index, x, packed, choice) for name, choice in choices.items()}
    first, *others = candidates(devices.gpu(index), len(x), shape)
    workload = tile_search.of_linear(first, x, packed)
    if differing := tile_search.with_other_bits(workload, others):
        raise self_check.failure(label(shape), f"the tile {differing[0]} changes its bits")
    named = {DEFAULT: first} | {str(tile): tile for tile in others}
    return {name: partial(workload.run, tile) for name, tile in named.items()}


def _cases(method: Any, shape: Shape, device: torch.device) -> Iterator[Case]:
    rows = scratch.cut(shape[0], _MOST_WEIGHTS // shape[1])
    columns = shape[1]
    weight = scratch.weight(device, _DTYPE, rows, columns)
    first = pack(weight)
    index = devices.index_of(weight)
    if index is not None:  # Compiles the candidates side by side.
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            specs = kernel_specs(devices.gpu(index), shape)
            list(threads.map(lambda spec: launch.load_kernel(spec, index), specs))
    copies = timer.copies_past_l2(first.nbytes) if weight.is_cuda else 1
    packed = tile_search.copies_of(first, copies)
    layers = [_stock_layer(method, weight.clone() if i else weight) for i in range(copies)]

    def stock(x: Tensor, i: int) -> object:
        return method.apply(layers[i], x, None)

    for tokens in (*tiles.TOKEN_COUNTS, *_LARGER_BATCHES[device.type]):
        x = scratch.values(device, _DTYPE, tokens, columns)
        yield Case(tokens, copies, {STOCK: partial(stock, x), **_ours(shape, x, packed)})


def _use_tiles(shape: Shape, device: torch.device, by_tokens: Mapping[int, str]) -> None:
    for tokens, name in sorted(by_tokens.items(), reverse=True):
        gpu = devices.gpu(device.index)
        if name == _UNPACK:  # Assume that unpacking wins from somewhat below this batch.
            heuristics.CALIBRATED_MOST_TOKENS[(gpu, *shape)] = 3 * tokens // 4
        else:
            tiles.CALIBRATED[(gpu, tokens, *shape)] = envs.parse_tile_size(name)


def of(module: Any) -> Benchmark:
    rows, columns = module.weight.shape
    cases = partial(_cases, getattr(module, "quant_method", _BY_TORCH), (rows, columns))
    return Benchmark(label((rows, columns)), cases, partial(_use_tiles, (rows, columns)))
