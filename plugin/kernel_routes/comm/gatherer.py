"""Chooses a gather's transport, alike on every rank: by sizes, types and agreed settings only."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from kernel_routes import envs
from kernel_routes.comm import b12x, ipc
from kernel_routes.comm.agreement import UnavailableError, on_every_rank
from kernel_routes.comm.payload import Payload, gathered_shape
from kernel_routes.comm.transport import Transport
from kernel_routes.cuda.stream_order import StreamOrder
from kernel_routes.errors import ConfigError

B12X, IPC, GLOO = "B12X", "CUDA IPC", "Gloo"


class GatherTransport(Protocol):
    nbytes: int  # The device memory that it holds.

    def try_gather(self, payloads: Sequence[Payload]) -> bool:
        """Fills the targets of one payload or two, or returns False."""


class OneMessage:
    """The CPU path: the payloads' bytes, in one collective."""

    nbytes = 0

    def __init__(self, gather: Callable[[Tensor], Tensor]) -> None:
        self._gather = gather

    def try_gather(self, payloads: Sequence[Payload]) -> bool:
        sources = [payload.source.flatten() for payload in payloads]
        gathered = self._gather(torch.cat(sources))
        parts = gathered.split([len(source) for source in sources], dim=1)
        for payload, part in zip(payloads, parts, strict=True):
            payload.target.copy_(part.unflatten(1, payload.source.shape).transpose(0, 1))
        return True


class Gatherer:
    """Every rank of the group makes one, and then makes the same calls in the same order."""

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, *, may_use_b12x: bool = True
    ) -> None:
        self.size = group.size()
        self._order = StreamOrder()
        self.max_tokens = min(on_every_rank(group, envs.gather_max_tokens))
        self.transports: dict[str, GatherTransport] = {}  # In order of preference.
        self._unavailable: dict[str, str] = {}
        choices = set(on_every_rank(group, envs.GATHER_TRANSPORT.get))
        if len(choices) > 1:
            raise ConfigError(f"The ranks disagree on {envs.GATHER_TRANSPORT.name}.")
        (choice,) = choices
        own = IPC if device.type == "cuda" else GLOO
        # Ours is set up first whatever the choice, since it tests the links that B12X uses too.
        if own == IPC:
            self._connect(IPC, lambda: ipc.connect(group, device.index))
        else:
            self._connect(GLOO, lambda: OneMessage(Transport(group).gather))
        ipc_reason = self._unavailable.get(IPC, "")
        if ipc.LOST_WRITES in ipc_reason:
            self._unavailable[B12X] = ipc_reason
        elif choice != "ipc" and may_use_b12x:
            self._connect(B12X, lambda: b12x.connect(group, device, self.max_tokens))
        order = {"auto": (B12X, own), "b12x": (B12X,), "ipc": (own,)}[choice]
        self.transports = {name: self.transports[name] for name in order if name in self.transports}
        self.calls = dict.fromkeys(self.transports, 0)

    def _connect(self, name: str, connect: Callable[[], GatherTransport]) -> None:
        try:
            self.transports[name] = connect()
        except UnavailableError as error:
            self._unavailable[name] = str(error)

    def unavailable(self) -> dict[str, str]:
        widths = getattr(self.transports.get(B12X), "declined_widths", {})
        return self._unavailable | {
            f"{B12X}, rows of {' + '.join(map(str, sizes))} bytes": reason
            for sizes, reason in widths.items()
        }

    def _takes(self, tensors: Sequence[Tensor], token_dim: int) -> bool:
        return all(x.ndim and x.numel() and x.shape[token_dim] <= self.max_tokens for x in tensors)

    def try_gather_into(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], dim: int, token_dim: int = 0
    ) -> bool:
        """The outputs are dense. False leaves the gather to the standard collective."""
        if not self._takes(tensors, token_dim):
            return False
        if tensors[0].is_cuda:
            self._order.wait_for_previous(tensors[0].device)
        pairs = zip(tensors, outputs, strict=True)
        payloads = [Payload.of(x.detach(), out, dim % x.ndim, token_dim) for x, out in pairs]
        for name, transport in self.transports.items():
            if transport.try_gather(payloads):
                self.calls[name] += 1
                return True
        return False

    def try_gather(
        self, tensors: Sequence[Tensor], dim: int, token_dim: int = 0
    ) -> list[Tensor] | None:
        if not (self.transports and self._takes(tensors, token_dim)):
            return None
        outputs = [x.new_empty(gathered_shape(x, dim % x.ndim, self.size)) for x in tensors]
        return outputs if self.try_gather_into(outputs, tensors, dim, token_dim) else None
