"""A GEMM by cuBLAS that is summed in FP32 and rounded once, as those of our own kernels are.

By default torch lets cuBLAS round the parts of a split sum. On unaligned operands, cuBLAS also
rounds the sum before it adds the bias.
"""

import threading

import torch
from torch import Tensor

from kernel_routes.kernels import operands

_MIN_ARCH_FOR_FP32_OUTPUT = 80  # From BF16 operands, in torch.
_MOST_FP32_VALUES = 1 << 24
# Torch's switches that let a sum be rounded early. It has none for a single call.
_EARLY_ROUNDING = {
    torch.bfloat16: ("allow_bf16_reduced_precision_reduction",),
    torch.float16: ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"),
}
_switches_lock = threading.Lock()


def _through_fp32(arch: int, x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
    """In bands of tokens, which bound the FP32 result."""
    needs_fp32_operands = x.dtype == torch.bfloat16 and arch < _MIN_ARCH_FOR_FP32_OUTPUT
    if needs_fp32_operands:
        weight = weight.float()
    step = max(1, _MOST_FP32_VALUES // len(weight))
    for start in range(0, len(x), step):
        rows, target = x[start : start + step], out[start : start + step]
        if needs_fp32_operands:
            sums = weight.new_empty(target.shape)
            torch.mm(rows.float(), weight.T, out=sums)
        else:
            sums = torch.mm(rows, weight.T, out_dtype=torch.float32)
        torch.add(sums, bias, out=target)


def _launch(arch: int, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
        return
    is_aligned = operands.is_aligned(x) and operands.is_aligned(weight) and operands.is_aligned(out)
    if is_aligned and bias.data_ptr() % 16 == 0 and out.is_contiguous():
        torch.addmm(bias, x, weight.T, out=out)  # The epilogue adds the bias to the FP32 sum.
    else:
        _through_fp32(arch, x, weight, bias, out)


def gemm(arch: int, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Torch's switches are off only for the launch, so the engine's own layers keep theirs."""
    matmul = torch.backends.cuda.matmul
    with _switches_lock:
        were_on = [name for name in _EARLY_ROUNDING[x.dtype] if getattr(matmul, name)]
        try:
            for name in were_on:
                setattr(matmul, name, False)
            _launch(arch, operands.dense_rows(x), weight, bias, operands.as_rows(out))
        finally:
            for name in were_on:
                setattr(matmul, name, True)
