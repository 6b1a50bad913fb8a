"""Keeps FP32 outer products exact in the engines' invariant modes, whose GEMMs round to TF32.

Transformers before 5.19 takes RoPE's angles from one, and TF32 holds no position above 2,048.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines.hooks import Hook
from kernel_routes.errors import RouteError


def _is_outer_product(a: Tensor, b: Tensor, ndim: int) -> bool:
    """Any other call, an invalid one included, is left to the engine."""
    if not (a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == ndim):
        return False
    return a.shape[-1] == b.shape[-2] == 1 and a.shape[:-2] == b.shape[:-2]


def _bmm(
    original: Callable[..., Tensor], a: Tensor, b: Tensor, *, out: Tensor | None = None
) -> Tensor:
    if not _is_outer_product(a, b, 3):
        return original(a, b, out=out)
    product = (a * b).contiguous()
    return product if out is None else out.copy_(product)


def _mm(
    original: Callable[..., Tensor],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if not _is_outer_product(a, b, 2):
        return original(a, b, bias, *args, **kwargs)
    product = (a * b).contiguous()
    return product if bias is None else product.add_(bias)


def hooks(module: str) -> tuple[Hook, ...]:
    """Every matmul of the mode ends in one of these two. `require_exact` checks that it does."""
    targets = {"bmm_batch_invariant": _bmm, "matmul_persistent": _mm}
    return tuple(
        Hook(f"{module}:{name}", wrapper, ("a", "b"), optional=True, is_imported_late=True)
        for name, wrapper in targets.items()
    )


def require_exact(device: torch.device) -> None:
    """The mode registers its functions with torch, so one that was hooked too late would stay."""
    frequencies = 0.9 ** torch.arange(64, dtype=torch.float32, device=device).view(1, 64, 1)
    positions = torch.arange(4000, 4064, dtype=torch.float32, device=device).view(1, 1, 64)
    if not torch.equal(frequencies @ positions, frequencies * positions):
        raise RouteError("This release's invariant mode would round RoPE's angles to TF32.")
