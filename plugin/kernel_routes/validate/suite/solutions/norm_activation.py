"""Norms and gated activations. The engines' kernels add in place, so they get copies."""

import torch
from torch import Tensor
from torch.nn import functional

from kernel_routes import ops
from kernel_routes.validate.suite.solutions.operands import dense


def norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    return ops.rms_norm(x, weight, eps, zero_centered=zero_centered)


def torch_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    factors = weight.float() + int(zero_centered)
    return functional.rms_norm(x.float(), weight.shape, factors, eps).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return ops.rms_norm(x, weight, eps, residual)


def torch_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, eps), total


def vllm_add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from vllm._custom_ops import fused_add_rms_norm

    out, total = dense(x.clone(), residual.clone())
    fused_add_rms_norm(out, total, *dense(weight), eps)
    return out, total


def silu(x: Tensor) -> Tensor:
    return ops.silu_and_mul(x)


def torch_silu(x: Tensor) -> Tensor:
    gate, up = torch.chunk(x, 2, dim=-1)
    return functional.silu(gate) * up


def gelu_tanh(x: Tensor) -> Tensor:
    return ops.gelu_tanh_and_mul(x)


def torch_gelu_tanh(x: Tensor) -> Tensor:
    gate, up = torch.chunk(x, 2, dim=-1)
    return functional.gelu(gate, approximate="tanh") * up
