"""torch.distributed's own exchanges, on bytes."""

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


class Transport:
    """Every rank must make the same calls, with tensors of the same shape."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        """None is the default group."""
        self.group = group
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        if self.rank < 0:
            raise ValueError("This rank is not in the group.")

    def can_exchange(self) -> bool:
        return True

    def gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape], in the order of the ranks."""
        out = x.new_empty((self.size, *x.shape))
        if x.numel():
            _all_gather(_bytes(out), _bytes(x.contiguous()), self.group)
        return out

    def concatenate(self, x: Tensor, dim: int) -> Tensor:
        dim %= x.ndim
        return self.gather(x).movedim(0, dim).flatten(dim, dim + 1)

    def exchange(self, x: Tensor) -> Tensor:
        """Sends x[i] to rank i. Row i of the result comes from rank i."""
        out = x.new_empty(x.shape)
        if x.numel():
            dist.all_to_all_single(_bytes(out), _bytes(x.contiguous()), group=self.group)
        return out
