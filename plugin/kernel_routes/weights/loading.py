"""Lets a model be built with no storage for its large weights, which are packed as they arrive."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.formats.stored import StoredWeight, Survey
from kernel_routes.ops import packing
from kernel_routes.weights import freed_tensor
from kernel_routes.weights.buffer import PackedBuffer
from kernel_routes.weights.values import Holder, State, Values

_building_on = contextvars.ContextVar[torch.device | None]("building_on", default=None)


@contextlib.contextmanager
def building(device: torch.device) -> Iterator[None]:
    token = _building_on.set(device)
    try:
        yield
    finally:
        _building_on.reset(token)


def building_on() -> torch.device | None:
    """None unless the model that is being built is the one to route."""
    return _building_on.get()


def create_blank(
    create: Callable[[], Any], layer: nn.Module, may_be_packed: Callable[[Tensor], bool]
) -> Any:
    """Runs `create`, which gives the layer parameters that are empty or zero, and nothing else."""
    device, wanted = torch.empty(0).device, _building_on.get()
    if wanted is None or device.type != wanted.type:
        return create()
    with torch.device("meta"):
        result = create()
    for parameter in layer.parameters(recurse=False):
        if parameter.is_meta:
            freed_tensor.free_storage(parameter, Values(parameter, device, Holder.LOADER))
            if not may_be_packed(parameter):
                freed_tensor.restore(parameter)
    return result


def preallocate(kind: type[StoredWeight], name: str, parameter: Tensor) -> None:
    """Gives a blank weight its packed buffer, now, while the engine's pool is in use."""
    values = freed_tensor.values_of(parameter)
    if values is not None and values.state is State.BLANK:
        room = Survey(kind.least_nbytes(*parameter.shape))
        stored = packing.allocate(kind, parameter, room, keep_original=False)
        values.start_blank_in(PackedBuffer(stored), name)


def restore_unless(model: nn.Module, is_taken: Callable[[Values], object]) -> None:
    for parameter in model.parameters():
        if (values := freed_tensor.values_of(parameter)) and not is_taken(values):
            freed_tensor.restore(parameter)
