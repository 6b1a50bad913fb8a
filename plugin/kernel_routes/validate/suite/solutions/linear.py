"""Linear layers and the gated FFN."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from kernel_routes import ops


def packed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Callable[..., Tensor]:
    held = ops.pack(weight)
    return lambda x, _, bias: ops.packed_linear(x, held, bias)


def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.plain_linear(x, weight, bias)


def deterministic(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.deterministic_linear(x, weight, bias)


def cublas(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, bias)


@functools.cache
def _invariant_product() -> Callable[..., Tensor]:
    from vllm.model_executor.determinism import batch_invariant

    batch_invariant.resolve_tuned_matmul_configs()
    product: Callable[..., Tensor] = batch_invariant.linear_batch_invariant
    return product


def vllm_invariant(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _invariant_product()(x, weight, bias)


def deterministic_ffn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return ops.deterministic_ffn(x, gate, up, down)


def ffn_module(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    module = ops.DeterministicFFN(x.shape[1], len(gate), device="meta")
    weights = {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}
    out: Tensor = torch.func.functional_call(module, weights, x)
    return out


def cublas_ffn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)
