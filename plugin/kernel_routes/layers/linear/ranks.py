"""The fixed-order sum across an engine's TP ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.comm.gatherer import Gatherer
from kernel_routes.comm.transport import Transport
from kernel_routes.ops import library
from kernel_routes.ops.collectives import MOST_GATHERED_BYTES

Exchange = Callable[[Tensor, Tensor], None]  # An all-to-all into the first, of [ranks, size].
_ATTRIBUTE = "_kernel_routes_transport"


def _share(total: Tensor, rank: int) -> Tensor:
    return total.clone() if rank == 0 else torch.zeros_like(total)


# If it saw the zeros, a compiler would drop the op that gives `total`, and with it this rank's part
# in that op's collective.
_SHARE_OP = library.register("rank_share", _share, _share)


def rank_share(total: Tensor, rank: int) -> Tensor:
    """Rank 0 gives all of a sum and the others zeros, which is exact in any order."""
    if torch.compiler.is_compiling():
        traced: Tensor = _SHARE_OP(total, rank)
        return traced
    return total if rank == 0 else torch.zeros_like(total)


class EngineTransport(Transport):
    """Goes through the engine's own collectives, which it has made safe in CUDA graphs."""

    def __init__(self, coordinator: Any, device: torch.device, exchange: Exchange | None) -> None:
        """A collective: every rank of the group must make one."""
        super().__init__(coordinator.device_group)
        self._coordinator = coordinator
        self._exchange = exchange
        # The invariant modes slow NCCL down, and an all-gather's bytes need none of their care.
        self._small = (
            Gatherer(coordinator.cpu_group, device, may_use_b12x=False) if self.size > 1 else None
        )
        self.remembers_sums = False  # See `known_sum`.
        self._last: tuple[Tensor, Tensor] | None = None

    def can_exchange(self) -> bool:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return self._exchange is not None or not is_capturing

    def exchange(self, x: Tensor) -> Tensor:
        if self._exchange is None:
            return super().exchange(x)
        out = x.new_empty(x.shape)
        self._exchange(out.flatten(1), x.contiguous().flatten(1))
        return out

    def gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        gathered = None
        if self._small and x.nbytes * self.size <= MOST_GATHERED_BYTES:
            gathered = self._small.try_gather([x.view(1, -1)], 0)
        out: Tensor = gathered[0] if gathered else self._coordinator.all_gather(x, dim=0)
        return out.view(self.size, *x.shape)

    def share_of(self, total: Tensor, *, is_on_every_rank: bool = True) -> Tensor:
        """For a layer whose results the engine will sum across ranks, wherever it chooses."""
        share = rank_share(total, self.rank)
        if self.remembers_sums and not torch.compiler.is_compiling():
            self._last = (share, total) if is_on_every_rank else None
        return share

    def known_sum(self, x: Tensor) -> Tensor | None:
        """What an all-reduce of the last share would give. A write to it in between goes unseen."""
        if self._last is None:
            return None
        share, total = self._last
        self._last = None
        is_share = (x.data_ptr(), x.nbytes, x.dtype) == (
            share.data_ptr(),
            share.nbytes,
            share.dtype,
        )
        return total.view(x.shape) if is_share and x.is_contiguous() else None


def find(coordinator: Any) -> EngineTransport | None:
    transport: EngineTransport | None = getattr(coordinator, _ATTRIBUTE, None)
    return transport


def transport_of(
    coordinator: Any, device: torch.device, exchange: Exchange | None
) -> EngineTransport:
    """The group's one transport, which the routes share."""
    transport = find(coordinator) or EngineTransport(coordinator, device, exchange)
    setattr(coordinator, _ATTRIBUTE, transport)
    return transport
