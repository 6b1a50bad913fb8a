"""csrc/norm/logsumexp.cu, and the same two figures on the CPU."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import logits as logit_rows
from kernel_routes.kernels.gemm import summation
from kernel_routes.kernels.operands import pointers


class Arguments(ctypes.Structure):
    _fields_ = (("logits", logit_rows.Logits), *pointers("out"))


def kernel_spec(dtype: torch.dtype) -> KernelSpec:
    threads = LANES * LANES
    return KernelSpec(
        "logsumexp", (*logit_rows.macros(dtype), ("THREADS", threads)), threads, 8 * LANES
    )


def _fill_on_cpu(out: Tensor, logits: Tensor) -> None:
    out[:, 0] = logits.amax(1)
    out[:, 1] = summation.padded_tree_sum(logit_rows.cpu_exp(logits - out[:, :1]).T).double().log()


def prepare(device: int | None, logits: Tensor) -> Callable[[Tensor, Tensor], None]:
    if device is None:
        return _fill_on_cpu
    spec = kernel_spec(logits.dtype)
    arguments = Arguments(logit_rows.struct_of(logits))
    run = launch.prepare(spec, device, (len(logits), 1), arguments, "logits.data", "out")

    def fill(out: Tensor, logits: Tensor) -> None:
        logits = logit_rows.readable(logits)
        run(logits.data_ptr(), out.data_ptr())

    return fill
