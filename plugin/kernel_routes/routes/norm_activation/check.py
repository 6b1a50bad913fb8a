"""The contract and the benchmark of norm-activation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernel_routes import ops
from kernel_routes.autotune import timer
from kernel_routes.errors import ConfigError
from kernel_routes.routes.norm_activation.self_tests import EPS, torch_norm
from kernel_routes.validate import stock
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.stock import Glue
from kernel_routes.validate.tensors import accuracy_finding, gaussian, same_bits, served_dtype

_OURS = "dependent"
_HIDDEN, _INNER, _QKV = 4096, 12288, 6144  # Qwen3-8B's.
_TOKEN_COUNTS = (1, 8, 32, 512, 8192)
_MOST_LAYER_TOKENS = 512  # Beyond that, the GEMMs hide the rest.


def _torch_gated(x: Tensor, activate: Callable[[Tensor], Tensor] = functional.silu) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return activate(gate) * up


def _pairs(weight: Tensor) -> Iterator[tuple[Callable[[Tensor], Tensor], ...]]:
    """Each op of ours, and torch's way."""
    for flag in (False, True):
        yield (
            partial(ops.rms_norm, weight=weight, eps=EPS, zero_centered=flag),
            partial(torch_norm, weight=weight, zero_centered=flag),
        )
    yield ops.silu_and_mul, _torch_gated
    gelu_tanh = partial(functional.gelu, approximate="tanh")
    yield ops.gelu_tanh_and_mul, partial(_torch_gated, activate=gelu_tanh)


def check(device: torch.device) -> Iterator[Finding]:
    is_invariant = True
    is_add_exact = True
    results = []
    for columns, dtype in ((4096, torch.bfloat16), (128, torch.bfloat16), (1002, torch.float16)):
        x, residual = gaussian(130, 2 * columns, 2, device).to(dtype).chunk(2, dim=1)
        weight = gaussian(1, columns, 1, device).to(dtype)[0]
        for ours, theirs in _pairs(weight):
            whole = ours(x)
            is_invariant &= all(same_bits(ours(x[-n:].clone()), whole[-n:]) for n in (1, 17))
            results.append((whole, theirs(x), theirs(x.double())))
        out, total = ops.rms_norm(x, weight, EPS, residual)
        is_add_exact &= same_bits(out, ops.rms_norm(x + residual, weight, EPS))
        is_add_exact &= same_bits(total, x + residual)
    yield Finding("a row has the same bits in any batch", is_invariant, f"{len(results)} cases")
    yield Finding("adding the residual first gives the same bits", is_add_exact)
    yield accuracy_finding(results)


def _torch_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch_norm(total, weight), total


def _candidates() -> dict[str, Glue]:
    """Compiled vLLM runs Inductor's kernels, and otherwise each engine its own."""
    build: Any = torch.compile
    return {
        "Inductor": Glue(build(_torch_add_norm), build(_torch_gated)),
        **stock.glue(EPS),
        _OURS: Glue(lambda x, residual, w: ops.rms_norm(x, w, EPS, residual), ops.silu_and_mul),
    }


def _layer(glue: Glue, x: Tensor, residual: Tensor, weight: Tensor, packed: Sequence[Any]) -> Any:
    """A decoder layer, with an ordinary copy in the place of attention."""
    qkv, output, gate_and_up, down = packed
    x, residual = glue.add_norm(x, residual, weight)
    attended = ops.packed_linear(x, qkv)[:, :_HIDDEN].clone()
    x, residual = glue.add_norm(ops.packed_linear(attended, output), residual, weight)
    return ops.packed_linear(glue.activate(ops.packed_linear(x, gate_and_up)), down)


def _cases(tokens: int, packed: Sequence[Any]) -> Iterator[tuple[str, int, Callable[..., Any]]]:
    """Each case's name, its copies of the weights, and a call of a candidate on one copy."""
    device = torch.device("cuda")
    dtype = served_dtype()
    weight = gaussian(1, _HIDDEN, 1, device).to(dtype)[0]
    x, gates = (gaussian(tokens, n, 1, device).to(dtype) for n in (_HIDDEN, 2 * _INNER))
    residual = x.flip(1)
    yield "add and norm", 1, lambda glue, _: glue.add_norm(x, residual, weight)
    yield "activation", 1, lambda glue, _: glue.activate(gates)
    if packed and tokens <= _MOST_LAYER_TOKENS:
        yield (
            "layer, packed",
            len(packed),
            lambda glue, i: _layer(glue, x, residual, weight, packed[i]),
        )


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    if shapes:
        raise ConfigError(f"{route} is timed on Qwen3-8B's shapes, and takes no others.")
    shapes = (_QKV, _HIDDEN), (_HIDDEN, _HIDDEN), (2 * _INNER, _HIDDEN), (_HIDDEN, _INNER)
    copies = 2 if served_dtype() == torch.bfloat16 else 0  # A layer alone is far larger than L2.
    packed = [
        [ops.pack(gaussian(*shape, 0.02, torch.device("cuda"))) for shape in shapes]
        for _ in range(copies)
    ]
    candidates = _candidates()
    for tokens in token_counts or _TOKEN_COUNTS:
        for case, copies, call in _cases(tokens, packed):
            calls = {name: partial(call, glue) for name, glue in candidates.items()}
            repeats = 32 if tokens <= 512 else 4
            with_overlap, without_overlap = timer.time_all(calls, copies, repeats)
            fastest = min(calls.keys() - {_OURS}, key=with_overlap.__getitem__)
            yield Timing(case, tokens, True, fastest, _OURS, with_overlap, without_overlap)
