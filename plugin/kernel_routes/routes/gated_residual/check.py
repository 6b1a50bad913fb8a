"""The contract and the benchmark of gated-residual."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from kernel_routes.autotune import timer
from kernel_routes.errors import ConfigError
from kernel_routes.ops import gated_residual_down, gated_residual_mix
from kernel_routes.validate import stock
from kernel_routes.validate.checkpoint import Checkpoint
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import gaussian, same_bits, served_dtype

HIDDEN, STREAMS, RANK = 2560, 4, 320  # Qwen3.8-Flash-Next's.
_PADDED_ROWS = 336  # As vLLM holds down and inject.
_DOWN = re.compile(r"input_mix_weight_down\.weight$")
_SMALL_TILES = ("16x8x1", "16x16x2")


def _ours(xn: Tensor, down: Tensor, up: Tensor, streams: int = STREAMS, **options: Any) -> Tensor:
    lowrank, _ = gated_residual_down(xn, down, streams, up.shape[1], **options)
    return gated_residual_mix(lowrank, xn, up, streams, **options)


def _unfused(
    xn: Tensor,
    down: Tensor,
    up: Tensor,
    streams: int = STREAMS,
    gemm: Callable[[Tensor, Tensor], Tensor] = linear,
) -> Tensor:
    lowrank = silu(gemm(xn, down)[:, : up.shape[1]] / streams)
    return (gemm(lowrank, up).sigmoid() * xn).view(len(xn), streams, -1).mean(1)


def _check_weights(down: Tensor, up: Tensor, streams: int, detail: str) -> Iterator[Finding]:
    xn = gaussian(130, down.shape[1], 1, down.device).to(down.dtype)
    whole = _ours(xn, down, up, streams)
    tiles = (None, *_SMALL_TILES) if xn.is_cuda else (None,)
    agree = all(
        same_bits(_ours(xn[-tokens:], down, up, streams, tile=tile), whole[-tokens:])
        for tokens in (1, 17)
        for tile in tiles
    )
    yield Finding("a row has the same bits for every batch and tile", agree, detail)
    exact = _unfused(xn.double(), down.double(), up.double(), streams)
    ratio = float((whole - exact).norm() / (_unfused(xn, down, up, streams) - exact).norm())
    yield Finding("error against float64 is within torch's", ratio <= 1, f"{detail}, {ratio:.2f}x")


def check(device: torch.device) -> Iterator[Finding]:
    down = gaussian(48, 1280, 0.05, device)
    up = gaussian(1280, 40, 0.2, device)
    for name in ("bfloat16", "float16"):
        dtype = getattr(torch, name)
        yield from _check_weights(down.to(dtype), up.to(dtype), STREAMS, name)


def check_checkpoint(checkpoint: Checkpoint, device: torch.device) -> Iterator[Finding]:
    """The first site, if the model has any. The contract holds for any count of streams."""
    names = [name for names in checkpoint.files.values() for name in names if _DOWN.search(name)]
    if names:
        pair = names[0], _DOWN.sub("input_mix_weight_up.weight", names[0])
        found = dict(checkpoint.only(pair.__contains__).read("gated residual"))
        if len(found) == 2:
            down, up = (found[name].to(device) for name in pair)
            yield from _check_weights(down, up, 1 if len(up) % STREAMS else STREAMS, pair[0])


def _candidates(xn: Tensor) -> dict[str, dict[str, Callable[[Tensor, Tensor], object]]]:
    """The stock down projections are bare GEMMs: their SiLU is not counted."""
    gemms = {"cuBLAS": linear, **stock.vllm_invariant_linear()}
    down: dict[str, Callable[[Tensor, Tensor], object]] = {
        name: partial(lambda f, weight, _: f(xn, weight), f) for name, f in gemms.items()
    }
    both: dict[str, Callable[[Tensor, Tensor], object]] = {
        f"{name}, unfused": partial(_unfused, xn, gemm=f) for name, f in gemms.items()
    }
    if len(xn) <= 16 and xn.dtype == torch.bfloat16:
        if tiny_gemm := stock.sglang_kernel("gemm.tiny_gemm", "tiny_gemm_bf16"):
            down["tiny_gemm"] = lambda weight, _: tiny_gemm(xn, weight[:RANK])
        if fused := stock.sglang_kernel("gemm.hc_mix", "fused_hc_mix"):
            both["fused_hc_mix"] = lambda weight, up: fused(xn, weight[:RANK], up, STREAMS, HIDDEN)
    down["gated"] = lambda w, _: gated_residual_down(xn, w, STREAMS, RANK, constant_weights=True)
    both["gated"] = partial(_ours, xn, constant_weights=True)
    return {"down": down, "down, up and mix": both}


def rotated_weights() -> list[tuple[Tensor, Tensor]]:
    device = torch.device("cuda")
    width = STREAMS * HIDDEN
    down = gaussian(_PADDED_ROWS, width, 0.02, device)
    up = gaussian(width, RANK, 0.02, device)
    down = down.to(served_dtype())
    up = up.to(served_dtype())
    return [(down.clone(), up.clone()) for _ in range(timer.copies_past_l2(up.nbytes))]


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    if shapes:
        raise ConfigError(f"{route} is timed on Qwen3.8-Flash-Next's shapes, and takes no others.")
    layers = rotated_weights()
    for tokens in token_counts or (1, 8, 16, 1024):
        xn = gaussian(tokens, STREAMS * HIDDEN, 1, layers[0][0].device).to(served_dtype())
        for case, candidates in _candidates(xn).items():
            calls = {name: partial(lambda f, i: f(*layers[i]), f) for name, f in candidates.items()}
            with_overlap, without_overlap = timer.time_all(calls, len(layers))
            fastest = min(calls.keys() - {"gated"}, key=with_overlap.__getitem__)
            yield Timing(case, tokens, True, fastest, "gated", with_overlap, without_overlap)
