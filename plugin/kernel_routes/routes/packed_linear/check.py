"""The contract and the benchmark of packed-linear."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from kernel_routes.autotune import timer
from kernel_routes.errors import CheckpointError
from kernel_routes.kernels.gemm import heuristics
from kernel_routes.ops import (
    PackedWeight,
    deterministic_linear,
    pack,
    packed_linear,
    plain_linear,
    repack,
    unpack,
)
from kernel_routes.validate.checkpoint import Checkpoint, is_of_experts
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import check_accuracy, gaussian, same_bits, samples_of

# Qwen3-8B: qkv, output, gate and up, down, head.
SHAPES = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (151936, 4096))
TOKEN_COUNTS = (1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192)
_ROW_WEIGHTS = 1024


def _check_gemms(weights: Sequence[Tensor]) -> Iterator[Finding]:
    agree = True
    for weight in weights:
        x = gaussian(16, weight.shape[1], 1, weight.device)
        agree &= same_bits(packed_linear(x, pack(weight)), plain_linear(x, weight))
    yield Finding("packed and plain weights give the same bits", agree, f"{len(weights)} shapes")
    yield check_accuracy(lambda x, weight: packed_linear(x, pack(weight)), weights)


def check(device: torch.device) -> Iterator[Finding]:
    patterns = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16).view(256, -1)
    yield Finding("all 65,536 bit patterns come back", same_bits(unpack(pack(patterns)), patterns))

    weights = [gaussian(*shape, 0.02, device) for shape in ((512, 4096), (200, 576), (77, 1001))]
    for weight in weights:
        weight[1] = 0
        weight[::7, ::97] *= 2**-20
    yield from _check_gemms(weights)

    agree = True
    for weight in weights:
        x = gaussian(300, weight.shape[1], 1, device)
        packed = pack(weight)
        batches = (x[:40], x) if x.is_cuda else (x[:40],)
        for rows in batches:
            agree &= same_bits(
                deterministic_linear(rows, packed), deterministic_linear(rows, weight)
            )
    yield Finding("in large batches too, under deterministic-linear", agree)

    weight = weights[0]
    packed = pack(weight, keep_original=True)
    x = gaussian(4, weight.shape[1], 1, device)
    weight[:, ::2] = 0
    overflowed = not repack(packed, weight)
    yield Finding(
        "an update with too many escapes is still served right",
        overflowed and same_bits(packed_linear(x, packed), plain_linear(x, weight)),
    )


def _as_matrix(tensor: Tensor) -> Tensor:
    """A few long rows would be padded to a whole tile's, and packed in one piece."""
    if tensor.ndim == 2:
        return tensor
    values = tensor.flatten()
    if padding := -len(values) % _ROW_WEIGHTS:
        values = torch.nn.functional.pad(values, (0, padding))
    return values.view(-1, _ROW_WEIGHTS)


def check_checkpoint(checkpoint: Checkpoint, device: torch.device) -> Iterator[Finding]:
    checkpoint = checkpoint.only(lambda name: not is_of_experts(name))
    broken = []
    checked = 0
    weights = 0
    nbytes = 0
    for name, tensor in checkpoint.read("round trip"):
        if tensor.numel() == 0:
            continue
        matrix = _as_matrix(tensor.to(device))
        packed = pack(matrix)
        checked += 1
        if not same_bits(unpack(packed), matrix):
            broken.append(name)
        if tensor.ndim == 2:
            weights += matrix.numel()
            nbytes += min(packed.nbytes, matrix.nbytes)  # One that would grow is not packed.

    if not weights:
        raise CheckpointError("The checkpoint holds no BF16 matrix, so nothing can be packed.")
    bits = 8 * nbytes / weights
    skipped = len(checkpoint) - checked
    detail = f"{checked} tensors, {bits:.2f} bits a weight in the matrices"
    if skipped:
        detail += f"; {skipped} others are not BF16"
    if broken:
        detail += f"; differing: {', '.join(broken[:5])}"
    figures = {"tensors": checked, "skipped": skipped, "bits_per_weight": bits}
    yield Finding("the checkpoint's tensors come back", not broken, detail, figures)
    if samples := samples_of(checkpoint, device, rows=2048):
        yield from _check_gemms(samples)


def _bench_shape(rows: int, columns: int, token_counts: Sequence[int]) -> Iterator[Timing]:
    device = torch.device("cuda")
    weight = gaussian(rows, columns, 0.02, device)
    first = pack(weight)
    copies = timer.copies_past_l2(first.nbytes)
    plain = [weight.clone() for _ in range(copies)]
    packed = [PackedWeight(first.data.clone(), first.shape) for _ in plain]
    served = heuristics.unsupported_reason(weight) is None
    for tokens in token_counts:
        x = gaussian(tokens, columns, 1, device)

        def candidates(x: Tensor = x) -> dict[str, timer.Call]:
            return {
                "cuBLAS": lambda i: linear(x, plain[i]),
                "packed": lambda i: packed_linear(x, packed[i]),
                "read only": lambda i: timer.read_all(packed[i].data),
            }

        times = timer.time_all(candidates(), copies, least_calls=32 if tokens <= 256 else 1)
        yield Timing(f"{rows}x{columns}", tokens, served, "cuBLAS", "packed", *times)


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    for rows, columns in shapes or SHAPES:
        yield from _bench_shape(rows, columns, token_counts or TOKEN_COUNTS)
