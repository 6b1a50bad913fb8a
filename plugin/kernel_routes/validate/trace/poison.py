"""Finds elements that were never written: they follow whatever the memory held before."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from kernel_routes.validate.trace.compare import first_index
from kernel_routes.validate.trace.layouts import element_bytes, storage_bytes
from kernel_routes.validate.trace.outcomes import Fault

POISONS = (0xFF, 0x5A)  # One alone could be the right answer.
_MARGIN = 512  # Bytes on each side of a destination. It keeps the allocator's alignment.
_ALLOCATORS = (
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "empty_strided"),
    (Tensor, "new_empty"),
)


def destination(like: Tensor, poison: int) -> Tensor:
    memory = torch.full((like.nbytes + 2 * _MARGIN,), poison, dtype=torch.uint8, device=like.device)
    return memory[_MARGIN:-_MARGIN].view(like.dtype).view(like.shape)


def require_margins(name: str, output: Tensor, poison: int) -> None:
    memory = storage_bytes(output)
    if (torch.cat([memory[:_MARGIN], memory[-_MARGIN:]]) != poison).any():
        raise Fault("overrun", f"memory next to {name} was written")


@contextlib.contextmanager
def poisoned_allocations(expected: Mapping[str, Tensor], poison: int) -> Iterator[None]:
    """For solutions that allocate their own outputs."""

    def poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def wrapper(*arguments: Any, **keywords: Any) -> Tensor:
            tensor = allocate(*arguments, **keywords)
            is_real = not torch.compiler.is_compiling() and type(tensor) is Tensor
            if is_real and not tensor.is_meta and keywords.get("out") is None:
                storage_bytes(tensor).fill_(poison)
            return tensor

        return wrapper

    # Compiled code is out of the wrappers' reach, but tends to get the blocks freed last.
    blocks = [
        torch.full((like.nbytes,), poison, dtype=torch.uint8, device=like.device)
        for like in expected.values()
    ]
    blocks.clear()
    originals = [(owner, name, getattr(owner, name)) for owner, name in _ALLOCATORS]
    for owner, name, original in originals:
        setattr(owner, name, poisoning(original))
    try:
        yield
    finally:
        for owner, name, original in originals:
            setattr(owner, name, original)


def require_written(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> None:
    """Takes the outputs of a run with each poison."""
    for name, output in first.items():
        kept = (element_bytes(output) == POISONS[0]) & (element_bytes(second[name]) == POISONS[1])
        unwritten = kept.all(dim=1).view(output.shape)
        if count := int(unwritten.sum()):
            at = list(first_index(unwritten))
            raise Fault("unwritten", f"{name} has {count} unwritten elements, the first at {at}")
