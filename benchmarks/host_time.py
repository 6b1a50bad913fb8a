"""The host's time for one eager call of each op, beside torch's linear.

    python benchmarks/host_time.py

The operands are so small that the GPU keeps up, and a burst of calls fits its queue of launches.
"""

import statistics
import time
from collections.abc import Callable

import torch

from kernel_routes import ops, text
from kernel_routes.validate.tensors import gaussian

CALLS, BURSTS = 100, 31


def calls() -> dict[str, Callable[[], object]]:
    cuda = torch.device("cuda")
    x, many, weight = (gaussian(rows, 1024, 0.02, cuda) for rows in (4, 64, 1024))
    packed = ops.pack(weight)
    three = [weight, weight[:512], weight[:64]]
    all_packed = [ops.pack(each, keep_original=True) for each in three]
    types = [torch.float32] * 3
    down = weight[:132]
    up = gaussian(1024, 128, 0.02, cuda)
    lowrank = x[:, :128].contiguous()
    parts = torch.stack((x, x)).float()
    lengths = torch.full((4,), 1000, dtype=torch.int32, device=cuda)
    return {
        "torch's linear": lambda: torch.nn.functional.linear(x, weight),
        "packed_linear": lambda: ops.packed_linear(x, packed),
        "packed_linear, 64 tokens": lambda: ops.packed_linear(many, packed),
        "plain_linear": lambda: ops.plain_linear(x, weight),
        "deterministic_linear": lambda: ops.deterministic_linear(x, weight),
        "deterministic_linear, 64 tokens": lambda: ops.deterministic_linear(many, weight),
        "aux_gemv, three plain weights": lambda: ops.aux_gemv(x, three, types),
        "aux_gemv, three packed ones": lambda: ops.aux_gemv(x, all_packed, types),
        "gated_residual_down": lambda: ops.gated_residual_down(x, down, 4, 128),
        "gated_residual_mix": lambda: ops.gated_residual_mix(lowrank, x, up, 4),
        "topk": lambda scores=parts[0]: ops.topk(scores, lengths, 512),
        "join_partials": lambda: ops.join_partials(parts, x.dtype),
        "deterministic_ffn, 3 launches": lambda: ops.deterministic_ffn(x, weight, weight, weight),
    }


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - started) / CALLS


@torch.inference_mode()
def main() -> None:
    with torch.inference_mode(False):  # As an engine's weights are made.
        candidates = calls()
    bursts = [[*map(microseconds, candidates.values())] for _ in range(BURSTS)]
    medians = (f"{statistics.median(times):.1f}" for times in zip(*bursts, strict=True))
    print(text.table([("op", "microseconds"), *zip(candidates, medians, strict=True)]))


if __name__ == "__main__":
    main()
