"""Inputs and comparisons that the routes' checks share."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import linear

from kernel_routes.validate.checkpoint import Checkpoint
from kernel_routes.validate.results import Finding

_MAX_ERROR_RATIO = 1.1
_LARGEST_SAMPLE = 2.0**100  # Larger weights overflow any GEMM, and so measure no error.


def same_bits(a: Tensor, b: Tensor) -> bool:
    integers = torch.int32 if a.element_size() == 4 else torch.int16
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def gaussian(rows: int, columns: int, scale: float, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(rows + columns)
    values = torch.randn(rows, columns, generator=generator, device=device)
    return values.mul_(scale).bfloat16()


def served_dtype() -> torch.dtype:
    """What engines run on this GPU: before sm_80 there are no BF16 tensor cores."""
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


def samples_of(checkpoint: Checkpoint, device: torch.device, rows: int) -> list[Tensor]:
    """The first rows of one matrix of each shape."""
    samples: dict[torch.Size, Tensor] = {}
    for _, tensor in checkpoint.read("samples"):
        if tensor.ndim == 2 and tensor.numel() and tensor.shape not in samples:
            sample = tensor[:rows].to(device, copy=True)
            if sample.abs().max() < _LARGEST_SAMPLE:
                samples[tensor.shape] = sample
    return list(samples.values())


def accuracy_finding(
    results: Iterable[tuple[Tensor, Tensor, Tensor]], stock: str = "torch"
) -> Finding:
    """From our result, the stock one and the exact one, for each case."""
    worst = 0.0
    for *found, exact in results:
        error, stock_error = (float((out - exact).norm()) for out in found)
        if error == stock_error:
            ratio = 1.0
        elif stock_error:
            ratio = error / stock_error
        else:
            ratio = math.inf
        worst = math.inf if math.isnan(ratio) else max(worst, ratio)
    return Finding(
        f"error against float64 is within {_MAX_ERROR_RATIO}x {stock}'s",
        worst <= _MAX_ERROR_RATIO,
        f"at worst {worst:.3f}x",
        {"error_ratio": worst},
    )


def check_accuracy(gemm: Callable[[Tensor, Tensor], Tensor], weights: Iterable[Tensor]) -> Finding:
    def results() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for weight in weights:
            for tokens in (16, 40):
                x = gaussian(tokens, weight.shape[1], 1, weight.device).to(weight.dtype)
                yield gemm(x, weight), linear(x, weight), x.double() @ weight.double().T

    return accuracy_finding(results())
