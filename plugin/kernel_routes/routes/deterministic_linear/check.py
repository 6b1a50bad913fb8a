"""The contract and the benchmark of deterministic-linear."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from kernel_routes.autotune import timer
from kernel_routes.kernels.gemm.summation import SHARD_COUNTS
from kernel_routes.ops import deterministic_ffn, deterministic_linear, join_partials
from kernel_routes.ops.gated_silu import gated_silu
from kernel_routes.tiles import SEGMENTS, STEP_COLUMNS
from kernel_routes.validate import stock
from kernel_routes.validate.checkpoint import Checkpoint
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import check_accuracy, gaussian, same_bits, samples_of

_QWEN3_8B_FFN = (12288, 4096)
_BATCHES = (1, 7, 17, 64, 130)
_BACKWARD_FROM_TOKENS = 128


def in_shards(x: Tensor, weight: Tensor, shards: int, bias: Tensor | None = None) -> Tensor:
    """What that many TP ranks compute for a row-parallel layer."""
    parts = [
        deterministic_linear(*shard, shards=shards, out_dtype=torch.float32)
        for shard in zip(x.chunk(shards, 1), weight.chunk(shards, 1), strict=True)
    ]
    return join_partials(torch.stack(parts), x.dtype, bias)


def _check_weights(weights: Sequence[Tensor]) -> Iterator[Finding]:
    any_batch = True
    any_sharding = True
    sharded = 0
    for weight in weights:
        x = gaussian(max(_BATCHES), weight.shape[1], 1, weight.device).to(weight.dtype)
        whole = deterministic_linear(x, weight)
        for tokens in _BATCHES[:-1]:
            any_batch &= same_bits(deterministic_linear(x[-tokens:], weight), whole[-tokens:])
        if weight.shape[1] % (SEGMENTS * STEP_COLUMNS) == 0:
            sharded += 1
            for shards in SHARD_COUNTS[1:]:
                for rows in (slice(1), slice(64)):
                    any_sharding &= same_bits(in_shards(x[rows], weight, shards), whole[rows])
    yield Finding("a row has the same bits in any batch", any_batch, f"{len(weights)} weights")
    if sharded:
        yield Finding("TP 1, 2, 4 and 8 give the same bits", any_sharding, f"{sharded} weights")
    yield check_accuracy(deterministic_linear, weights)


def check(device: torch.device) -> Iterator[Finding]:
    weights = [gaussian(*shape, 0.02, device) for shape in ((256, 2176), (77, 1001))]
    yield from _check_weights([*weights, weights[0].half()])


def check_checkpoint(checkpoint: Checkpoint, device: torch.device) -> Iterator[Finding]:
    if samples := samples_of(checkpoint, device, rows=256):
        yield from _check_weights(samples)


def _ffn_on(gemm: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """As the engines run it: gate and up in one GEMM. It gets our one-pass activation too."""

    def ffn(x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
        both = gemm(x, gate_and_up)
        # Two halves of the buffer stand in for its two halves of columns: the traffic is the same.
        return gemm(gated_silu(*both.view(2, len(x), -1)), down)

    return ffn


def _ours(x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2)
    return deterministic_ffn(x, gate, up, down)


def _torch_ffn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def _forward(ffn: Callable[..., Tensor], x: Tensor, layers: Sequence[Any]) -> timer.Call:
    return lambda i: ffn(x, *layers[i])


def _with_backward(ffn: Callable[..., Tensor], x: Tensor, layers: Sequence[Any]) -> timer.Call:
    def call(i: int) -> None:
        gate_and_up, down = layers[i]
        leaves = [t.detach().requires_grad_() for t in (x, *gate_and_up.chunk(2), down)]
        torch.autograd.grad(ffn(*leaves), leaves, x)

    return call


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    """A gated FFN. A shape is that of its gate's weight."""
    device = torch.device("cuda")
    gemms = {"cuBLAS": linear, **stock.vllm_invariant_linear()}
    forwards = {name: _ffn_on(f) for name, f in gemms.items()} | {"deterministic": _ours}
    trainers = {"cuBLAS": _torch_ffn, "deterministic": deterministic_ffn}
    for inner, hidden in shapes or [_QWEN3_8B_FFN]:
        layers = [
            (gaussian(2 * inner, hidden, 0.02, device), gaussian(hidden, inner, 0.02, device))
            for _ in range(timer.copies_past_l2(6 * inner * hidden))
        ]
        for tokens in token_counts or (1, 16, 128, 2048):
            x = gaussian(tokens, hidden, 1, device)
            cases = {"forward": {n: _forward(f, x, layers) for n, f in forwards.items()}}
            if tokens >= _BACKWARD_FROM_TOKENS:
                cases["with backward"] = {
                    n: _with_backward(f, x, layers) for n, f in trainers.items()
                }
            for case, candidates in cases.items():
                times = timer.time_all(candidates, len(layers))
                name = f"FFN {inner}x{hidden}, {case}"
                yield Timing(name, tokens, True, "cuBLAS", "deterministic", *times)
