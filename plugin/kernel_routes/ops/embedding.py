"""An embedding's rows, straight from a packed weight."""

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.formats import lookup
from kernel_routes.ops import library


def _output(ids: Tensor, weight: PackedWeight) -> Tensor:
    if ids.dtype not in (torch.int32, torch.int64) or ids.device != weight.device:
        raise TypeError(f"ids must be int32 or int64, on {weight.device}.")
    if len(weight.shape) != 2 or weight.shape[1] % 2 or weight.original is not None:
        raise ValueError("The weight must be a matrix of an even width, with no unpacked copy.")
    return ids.new_empty((*ids.shape, weight.shape[1]), dtype=weight.dtype)


def _prepare(out: Tensor, ids: Tensor, weight: PackedWeight) -> library.Fill:
    operands.check_buffer(weight)
    return lookup.prepare(devices.index_of(ids), ids, weight)


# It takes the ids and the weight. Compiled code reaches it through a routed layer's op.
packed_embedding = library.PlannedOp(library.planner(_output, _prepare)).run
