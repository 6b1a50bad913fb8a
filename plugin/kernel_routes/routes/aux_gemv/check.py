"""The contracts and the benchmark of the aux-gemv routes."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_routes.autotune import timer
from kernel_routes.errors import ConfigError
from kernel_routes.formats import fp13
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.ops import UnfitWeightError, aux_gemv, pack, pack_fp13, unpack
from kernel_routes.routes.aux_gemv.model import MAX_TOKENS
from kernel_routes.validate import stock
from kernel_routes.validate.checkpoint import Checkpoint
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import gaussian, same_bits

C4_ROWS = (2048, 512, 64)
_FLASH_COLUMNS = 4096
_FLASH_C4_LAYERS = 21
_AUXILIARY = re.compile(r"(compressor\.(wkv|wgate)|indexer\.weights_proj)\.weight$")
_SMALLEST_NORMAL = 2**-14
_FP13_CONTRACT = f"FP13 moves only weights below 2^-14, by at most {fp13.MAX_ERROR:.2g}"

Weights = Sequence[Tensor | StoredWeight]


def _out_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    return torch.float32, torch.float32, x.dtype


def _fp13_damage(weight: Tensor) -> tuple[int, float, bool]:
    """How many weights FP13 changes, its largest error, and whether that keeps the contract."""
    error = (unpack(pack_fp13(weight)).float() - weight.float()).abs()
    moved = error > 0
    largest = float(error.max())
    all_tiny = bool((weight[moved].abs() < _SMALLEST_NORMAL).all())
    return int(moved.sum()), largest, all_tiny and largest <= fp13.MAX_ERROR


def _all_same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(same_bits(a, b) for a, b in zip(first, second, strict=True))


def _agree(x: Tensor, first: Weights, second: Weights) -> bool:
    return _all_same(aux_gemv(x, first, _out_dtypes(x)), aux_gemv(x, second, _out_dtypes(x)))


def check(device: torch.device) -> Iterator[Finding]:
    for name in ("bfloat16", "float16"):
        dtype = getattr(torch, name)
        weights = [gaussian(rows // 4, 1024, 0.02, device).to(dtype) for rows in C4_ROWS]
        x = gaussian(5, 1024, 1, device).to(dtype)
        fused = aux_gemv(x, weights, _out_dtypes(x))
        split = [aux_gemv(x, [w], [out.dtype])[0] for w, out in zip(weights, fused, strict=True)]
        packed = [pack(weight) for weight in weights]
        agree = _all_same(fused, split) and _agree(x, weights, packed)
        yield Finding("split, exact and packed give the same bits", agree, name)

        exact = x.double() @ weights[0].double().T
        error = float((fused[0] - exact).norm() / exact.norm())
        yield Finding(
            "FP32 outputs are within 1e-5 of float64", error <= 1e-5, f"{name}, {error:.1e}"
        )

        lossy = [pack_fp13(weight) for weight in weights]
        held = all(_fp13_damage(weight)[2] for weight in weights)
        unpacked = [unpack(weight) for weight in lossy]
        yield Finding(_FP13_CONTRACT, held and _agree(x, lossy, unpacked), name)


def check_checkpoint(checkpoint: Checkpoint, device: torch.device) -> Iterator[Finding]:
    """FP13 on the auxiliary projections, or on every matrix of a model that has none."""
    auxiliary = checkpoint.only(_AUXILIARY.search)
    weights = 0
    changed = 0
    largest = 0.0
    held = True
    refused = []
    for name, tensor in (auxiliary or checkpoint).read("FP13"):
        if tensor.ndim != 2 or tensor.numel() == 0:
            continue
        try:
            count, error, within = _fp13_damage(tensor.to(device))
        except UnfitWeightError as refusal:
            refused.append(f"{name}: {refusal}")
            continue
        weights += tensor.numel()
        changed += count
        largest = max(largest, error)
        held = held and within
    detail = f"{changed:,} of {weights:,} {'auxiliary ' if auxiliary else ''}weights change"
    detail += f" ({changed / max(weights, 1):.3%}), by at most {largest:.2g}"
    if refused:
        detail += f"; {len(refused)} tensors would run exact ({refused[0]})"
    figures = {"fp13_changed": changed, "fp13_largest_error": largest, "fp13_refused": len(refused)}
    yield Finding(_FP13_CONTRACT, held, detail, figures)


def _tiny_gemm(x: Tensor, layers: Sequence[Sequence[Tensor]]) -> dict[str, timer.Call]:
    """SGLang's own small-batch kernel on a concatenated copy, where SGLang is installed."""
    tiny_gemm = stock.sglang_kernel("gemm.tiny_gemm", "tiny_gemm_bf16")
    if tiny_gemm is None or x.dtype != torch.bfloat16:
        return {}
    concatenated = [torch.cat(tuple(weights)) for weights in layers]
    return {"tiny_gemm": lambda i: tiny_gemm(x, concatenated[i], out_dtype=torch.float32)}


def _on_streams(
    gemm: Callable[[Tensor, Tensor, torch.dtype], object],
    x: Tensor,
    layers: Sequence[Sequence[Tensor]],
) -> timer.Call:
    """As the engines run the projections, except that one of them keeps the current stream."""
    others = [torch.cuda.Stream(), torch.cuda.Stream()]

    def call(i: int) -> None:
        current = torch.cuda.current_stream()
        for stream in others:
            stream.wait_stream(current)
        for stream, weight, dtype in zip(
            [current, *others], layers[i], _out_dtypes(x), strict=True
        ):
            with torch.cuda.stream(stream):
                gemm(x, weight, dtype)
        for stream in others:
            current.wait_stream(stream)

    return call


def _cublas(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return x @ weight.T if dtype == x.dtype else torch.mm(x, weight.T, out_dtype=dtype)


def _split(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return aux_gemv(x, [weight], [dtype], constant_weights=True)[0]


def _layers_of(weights: Sequence[Any]) -> list[list[Any]]:
    def clone(weight: Any) -> Any:
        is_plain = isinstance(weight, Tensor)
        return weight.clone() if is_plain else dataclasses.replace(weight, data=weight.data.clone())

    return [[clone(weight) for weight in weights] for _ in range(_FLASH_C4_LAYERS)]


def _fused(x: Tensor, layers: Sequence[Weights], i: int) -> None:
    aux_gemv(x, layers[i], _out_dtypes(x), constant_weights=True)


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    """V4-Flash's C4 layer. Cold, its 21 layers take turns; warm, one stays in L2."""
    if shapes:
        raise ConfigError(f"{route} is timed on DeepSeek V4's shapes, and takes no others.")
    device = torch.device("cuda")
    ours = route.rpartition("-")[2]
    has_bf16 = torch.cuda.get_device_capability()[0] >= 8
    dtype_names = ("bfloat16", "float16") if has_bf16 else ("float16",)
    for name in dtype_names:
        dtype = getattr(torch, name)
        weights = [gaussian(rows, _FLASH_COLUMNS, 0.02, device).to(dtype) for rows in C4_ROWS]
        by_format = {
            "exact": _layers_of(weights),
            "fp13": _layers_of([pack_fp13(weight) for weight in weights]),
            "packed": _layers_of([pack(weight) for weight in weights]),
        }
        for tokens in token_counts or (1, 8, 16):
            x = gaussian(tokens, _FLASH_COLUMNS, 1, device).to(dtype)
            plain = by_format["exact"]
            candidates: dict[str, timer.Call] = {
                "three streams": _on_streams(_cublas, x, plain),
                **(_tiny_gemm(x, plain) if tokens <= MAX_TOKENS else {}),
                "split": _on_streams(_split, x, plain),
                **{
                    kind: functools.partial(_fused, x, layers) for kind, layers in by_format.items()
                },
            }
            for cache, copies in (("cold", _FLASH_C4_LAYERS), ("warm", 1)):
                times = timer.time_all(candidates, copies)
                case = f"{name}, {cache}"
                yield Timing(case, tokens, tokens <= MAX_TOKENS, "three streams", ours, *times)
