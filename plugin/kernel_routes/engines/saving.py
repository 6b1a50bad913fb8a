"""Lets safetensors, which reads a tensor through its address, save freed weights."""

from collections.abc import Callable, Mapping
from typing import Any

from kernel_routes.engines.hooks import Hook
from kernel_routes.weights import freed_tensor

Original = Callable[..., Any]


def identifying(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for code that asks for addresses only to find tensors that share storage."""
    with freed_tensor.identifying():
        return original(*args, **kwargs)


def with_host_copies(
    original: Original, tensors: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Unpacks one weight at a time on the GPU. The host holds a whole file's, as with stock."""
    if isinstance(tensors, dict):
        tensors = {
            name: tensor.to("cpu", copy=True) if freed_tensor.values_of(tensor) else tensor
            for name, tensor in tensors.items()
        }
    return original(tensors, *args, **kwargs)


# Callers import `save` and `save_file` by name, so the hook is on what both call.
HOOKS = (
    Hook(
        "safetensors.torch:_flatten_as_ptr",
        with_host_copies,
        ("tensors",),
        older=Hook("safetensors.torch:_flatten", with_host_copies, ("tensors",)),
    ),
    Hook("safetensors.torch:_remove_duplicate_names", identifying, ("state_dict",)),
)
