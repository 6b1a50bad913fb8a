"""The fixed-order sum across an engine's TP ranks."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.comm.transport import Transport


class EngineTransport(Transport):
    """Gathers through the engine's own collective, which it has made safe in CUDA graphs."""

    def __init__(self, coordinator: Any) -> None:
        super().__init__(coordinator.device_group)
        self._coordinator = coordinator

    def can_exchange(self) -> bool:
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def gather(self, x: Tensor) -> Tensor:
        gathered: Tensor = self._coordinator.all_gather(x.contiguous(), dim=0)
        return gathered.view(self.size, *x.shape)

    def share_of(self, total: Tensor) -> Tensor:
        """For a layer whose results the engine will sum across ranks, wherever the model chooses.

        Rank 0 gives all of it and the others zeros, which is exact in any order.
        """
        return total if self.rank == 0 else total.zero_()
