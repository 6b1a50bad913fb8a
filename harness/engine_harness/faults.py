"""Kernels made wrong or slow on purpose, for the tests of calibration and the self-check.

HARNESS_FAULTS       Some of the names in `_HOOKS`, with commas between them.
HARNESS_FAULTY_RANK  The one rank that has them.
HARNESS_LOSING_ROWS  With `given-times`, ours loses on layers that have so many outputs or heads.
"""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from kernel_routes.engines.hooks import Hook

Original = Callable[..., Any]
_KERNELS = "kernel_routes.kernels"


def wrong_linear(prepare: Original, *args: Any) -> Original:
    fill = prepare(*args)
    return lambda x, weights, bias, outs: (fill(x, weights, bias, outs), outs[0][..., -1].add_(9))


def wrong_experts(prepare: Original, *args: Any) -> Original:
    fill = prepare(*args)
    return lambda out, call: (fill(out, call), out.mul_(1.1))


def _wrong_norm(fill: Original, outs: Any, *args: Any) -> None:
    fill(outs, *args)
    outs[0].mul_(1.1)


def _wrong_packing(repack: Original, packed: Any, *args: Any, **kwargs: Any) -> Any:
    result = repack(packed, *args, **kwargs)
    packed.sections()[0][-1, 0, 0, 0] ^= 1
    return result


def wrong_attention(prepare: Original, *args: Any) -> Original:
    fill = prepare(*args)
    return lambda out, *operands: (fill(out, *operands), out.mul_(1.1))


def _slow_on_a_gpu(prepare: Original, *args: Any) -> Original:
    fill = prepare(*args)
    return lambda *operands: [fill(*operands) for _ in range(8)]


def _slow_on_the_cpu(fill: Original, *args: Any) -> None:
    time.sleep(0.05)
    fill(*args)


def _given_times(original: Original, calls: Mapping[str, Original]) -> dict[str, float]:
    """On every rank. The candidate kernels still run."""
    times = dict.fromkeys(original(calls), 100.0)
    if "stock" in calls:
        loses = str(calls["stock"](0).shape[1]) == os.environ.get("HARNESS_LOSING_ROWS")
        times["stock"] = 90 if loses else 150
    return times


_FAULTS: dict[str, dict[str, Original]] = {
    "wrong-linear": {f"{_KERNELS}.gemm.runtime:prepare": wrong_linear},
    "wrong-experts": {f"{_KERNELS}.moe.runtime:prepare": wrong_experts},
    "wrong-norm": {f"{_KERNELS}.norm.rms_norm:fill_on_cpu": _wrong_norm},
    "wrong-attention": {
        f"{_KERNELS}.attention.paged_attention:DeviceSchedule.prepare": wrong_attention,
        f"{_KERNELS}.attention.paged_attention_cpu:CpuSchedule.prepare": wrong_attention,
    },
    "wrong-packing": {"kernel_routes.ops.packing:repack": _wrong_packing},
    "slow-linear": {
        f"{_KERNELS}.gemm.decode_gemm:prepare": _slow_on_a_gpu,
        f"{_KERNELS}.gemm.summation:fill_on_cpu": _slow_on_the_cpu,
    },
}


def _on_the_faulty_rank(fault: Original, original: Original, *args: Any, **kwargs: Any) -> Any:
    rank = os.environ.get("HARNESS_FAULTY_RANK")
    if rank is None or int(rank) == torch.distributed.get_rank():
        return fault(original, *args, **kwargs)
    return original(*args, **kwargs)


_HOOKS = {
    name: [Hook(target, partial(_on_the_faulty_rank, fault)) for target, fault in faults.items()]
    for name, faults in _FAULTS.items()
} | {"given-times": [Hook("kernel_routes.autotune.timer:time_on_host", _given_times)]}


def hooks() -> list[Hook]:
    names = filter(None, os.environ.get("HARNESS_FAULTS", "").split(","))
    return [hook for name in names for hook in _HOOKS[name]]
