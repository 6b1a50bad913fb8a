"""The trainer's attention: the server's kernel going forward, and torch's going back."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, scaled_dot_product_attention

from kernel_routes.cuda.device import arch_name
from kernel_routes.errors import RouteError
from kernel_routes.kernels.attention import attention_cpu
from kernel_routes.layers.attention import flash
from kernel_routes.transformers.sequences import Sequences


def _gradients(tensors: list[Tensor], sequences: Sequences, scale: float) -> list[Tensor]:
    """`tensors` are q, k, v and the output's gradient. Padding reads a row of zeros."""
    if not tensors[0].is_cuda:  # The CPU's 16-bit kernel is the less accurate.
        tensors = [x.float() for x in tensors]
    tensors = [pad(x, (0, 0, 0, 0, 0, 1)) for x in tensors]
    outs = [torch.empty_like(x) for x in tensors[:3]]
    for tokens in sequences.rectangles:
        *inputs, of_out = (x[tokens].transpose(1, 2) for x in tensors)
        with torch.enable_grad():
            q, k, v = (x.requires_grad_() for x in inputs)
            out = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
        for whole, part in zip(outs, torch.autograd.grad(out, inputs, of_out), strict=True):
            whole[tokens] = part.transpose(1, 2)
    return [out[:-1] for out in outs]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, engine: str
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.sequences = sequences
        ctx.scale = scale
        if q.is_cuda:
            return flash.attend(engine, q, k, v, sequences.starts, max(sequences.lengths), scale)
        parts = zip(*(x.split(sequences.lengths) for x in (q, k, v)), strict=True)
        return torch.cat([attention_cpu.attend(q, k, v, scale)[0] for q, k, v in parts])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(gradient.device.type, enabled=False):
            found = _gradients([*ctx.saved_tensors, gradient], ctx.sequences, ctx.scale)
        return *(x.to(gradient.dtype) for x in found), None, None, None


def require_kernel(engine: str, device: torch.device, head_size: int) -> None:
    if reason := flash.unsupported_reason(arch_name(device), head_size):
        raise RouteError(f"This model cannot match a server: {reason}.")
    if device.type == "cuda":
        flash.kernels_of(engine)


def attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, engine: str
) -> Tensor:
    """Takes only the real tokens, as [tokens, heads, head size]."""
    out: Tensor = _Attention.apply(q, k, v, sequences, scale, engine)
    return out
