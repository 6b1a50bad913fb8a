"""Access to NVIDIA's Python bindings, which only CUDA builds of torch bring along."""

import functools
import importlib
from typing import Any

from kernel_routes.errors import RouteError


@functools.cache
def load(name: str) -> Any:
    """Imports `cuda.bindings.driver` or `cuda.bindings.nvrtc`."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise RouteError(
            f"The CUDA kernels need the cuda-bindings package ({error}). Install the release that "
            "matches torch's CUDA version, such as: pip install 'cuda-bindings==13.*'"
        ) from error


def checked(result: tuple[Any, ...]) -> Any:
    """Unpacks a binding's (status, value) result, and raises if the call failed."""
    status = result[0]
    if status:
        raise RouteError(f"A CUDA call failed with {status.name}.")
    return result[1] if len(result) > 1 else None
