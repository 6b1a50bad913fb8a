"""Registers functions as custom ops in torch.ops.kernel_routes."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("kernel_routes", "FRAGMENT")


def is_traced() -> bool:
    """Whether something follows the ops that are called, and so would miss a bare launch."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def register(name: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Returns a new inference op. It costs less host time than torch.library.custom_op's."""

    def backward(*_: Any) -> None:
        raise RuntimeError(f"kernel_routes::{name} is for inference, and has no gradient.")

    _LIBRARY.define(name + torch.library.infer_schema(implementation, mutates_args=()))
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, implementation, device)
    torch.library.register_fake(f"kernel_routes::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"kernel_routes::{name}", backward, lib=_LIBRARY)
    return getattr(torch.ops.kernel_routes, name).default
