"""All-gathers of a few rows, with the standard collective's bytes."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from kernel_routes.comm.gatherer import Gatherer
from kernel_routes.comm.payload import gathered_shape
from kernel_routes.comm.transport import Transport
from kernel_routes.ops import library


@dataclass(frozen=True)
class Connection:
    gatherer: Gatherer
    standard: Callable[[Tensor, int], Tensor]  # For the calls that the gatherer declines.


_connections: dict[tuple[dist.ProcessGroup, str], Connection] = {}


def attach(group: dist.ProcessGroup, device: torch.device, connection: Connection) -> None:
    """Makes the ops use this connection for the group, since an engine has its own collectives."""
    _connections[group, device.type] = connection


def connection_of(group: dist.ProcessGroup, device: torch.device) -> Connection:
    """The first call for a group sets its transports up, and so is a collective."""
    if (group, device.type) not in _connections:
        is_cuda = device.type == "cuda"
        transport = Transport(group)
        if is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A group's first gather sets it up. Make one before the capture.")
        with torch.cuda.device(device) if is_cuda else contextlib.nullcontext():
            gatherer = Gatherer(group, device)
        attach(group, device, Connection(gatherer, transport.concatenate))
    return _connections[group, device.type]


def _outputs(tensors: Sequence[Tensor], dim: int, ranks: int, group_name: str) -> list[Tensor]:
    return [x.new_empty(gathered_shape(x, dim % x.ndim, ranks)) for x in tensors]


def _all_gather(tensors: Sequence[Tensor], dim: int, ranks: int, group_name: str) -> list[Tensor]:
    if ranks == 1:
        return [x.clone(memory_format=torch.contiguous_format) for x in tensors]
    group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[attr-defined, arg-type]
    connection = connection_of(group, tensors[0].device)
    outputs = connection.gatherer.try_gather(tensors, dim)
    if outputs:
        return outputs
    return [connection.standard(x.contiguous(), dim).contiguous() for x in tensors]


_OP = library.register("all_gather", _all_gather, _outputs)


def _gather(tensors: list[Tensor], group: dist.ProcessGroup | None, dim: int) -> list[Tensor]:
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"Only tensors can be gathered, not a {type(x).__name__}.")
        if not -x.ndim <= dim < x.ndim:
            raise ValueError(f"A tensor of shape {list(x.shape)} has no dimension {dim}.")
        if x.device != tensors[0].device:
            raise ValueError(f"One tensor is on {tensors[0].device}, and the other on {x.device}.")
    ranks = dist.get_world_size(group)
    if ranks < 0:
        raise ValueError("This rank is not in the group.")
    group = dist.group.WORLD if group is None else group
    assert group is not None
    gather = _OP if library.is_traced() or library.needs_dispatcher(tensors) else _all_gather
    outputs: list[Tensor] = gather(tensors, dim, ranks, group.group_name)
    return outputs


def all_gather(x: Tensor, group: dist.ProcessGroup | None, dim: int = -1) -> Tensor:
    """Every rank's `x`, concatenated along `dim` in rank order. None is the default group."""
    return _gather([x], group, dim)[0]


def all_gather_pair(
    a: Tensor, b: Tensor, group: dist.ProcessGroup | None, dim: int = -1
) -> tuple[Tensor, Tensor]:
    """`all_gather` of two tensors, of any two types, behind one barrier."""
    first, second = _gather([a, b], group, dim)
    return first, second
