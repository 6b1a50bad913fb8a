"""The kernels of GPUs other than Hopper, and their other candidates, beside cuBLAS.

    KERNEL_ROUTES_FORCE_ARCH=sm_89 python benchmarks/portable.py [linear] [gemm] [experts]

Without the variable, it times the GPU's own choices. Each candidate's result is checked first.
Times are in microseconds, with / without PDL overlap.
"""

import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from kernel_routes import ops, text
from kernel_routes.autotune import timer
from kernel_routes.cuda import device as devices
from kernel_routes.kernels.gemm import heuristics, plain_gemm, runtime, sm80_core, sm80_packed_gemm
from kernel_routes.kernels.gemm.sm80_core import Block
from kernel_routes.kernels.moe import heuristics as moe_heuristics
from kernel_routes.kernels.moe import runtime as moe_runtime
from kernel_routes.kernels.moe.expert_operands import Experts
from kernel_routes.routes.packed_linear.check import SHAPES
from kernel_routes.tiles import MAX_DECODE_TOKENS, SEGMENTS, Tile
from kernel_routes.validate.experts import example_weights
from kernel_routes.validate.tensors import gaussian

DEVICE = torch.device("cuda")
TOKEN_COUNTS = (1, 16, 32, 48, 64, 128, 192, 256, 384, 512, 768, 832, 1024, 2048, 8192)
FLOORS = ((16, 1.25), (64, 1.0), (TOKEN_COUNTS[-1], 0.6))  # Of the speed-up, up to so many tokens.
MOST_CANDIDATE_TOKENS = 1024
BLOCKS = (
    *(sm80_core.FOR_64_TOKENS, Block(4, 2, 64, 2), Block(4, 1, 64, 3), Block(8, 2, 64, 2)),
    *(sm80_core.FOR_128_TOKENS, Block(4, 2, 128, 1), Block(8, 2, 128, 1), Block(4, 4, 64, 2)),
)
GEMM_SIZES = (2048, 4096, 4096)
GEMM_CEILING = 1.8
GEMM_BLOCKS = (
    *(plain_gemm.Block(128, n, shares_top) for n in (2, 3, 4) for shares_top in (False, True)),
    *(plain_gemm.Block(64, n) for n in (3, 4)),
)
EXPERTS = (128, 768, 2048)
EXPERT_TOKEN_COUNTS = (128, 256, 384, 512, 768, 1024, 2048, 8192)
TOP_K = 8

Times = dict[str, tuple[float, float]]


def benchmark(calls: Mapping[str, timer.Call], out: Tensor, copies: int, tokens: int) -> Times:
    """Each call fills `out`, and must agree with the first."""
    expected = None
    for name, call in calls.items():
        out.fill_(float("nan"))
        call(0)
        expected = out.float() if expected is None else expected
        if not (out - expected).norm() <= 2**-7 * expected.norm():
            raise SystemExit(f"{name} is wrong on an output of {list(out.shape)}.")
    with_overlap, without_overlap = timer.time_all(
        calls, copies, least_calls=16 if tokens <= 256 else 1
    )
    return {name: (with_overlap[name], without_overlap[name]) for name in calls}


def shown(pair: tuple[float, float], digits: int = 1) -> str:
    return " / ".join(f"{value:.{digits}f}" for value in pair)


def describe(choice: object) -> str:
    if isinstance(choice, sm80_packed_gemm.Schedule):
        return f"{choice.block}, {choice.splits} splits"
    return choice.name.lower() if isinstance(choice, heuristics.Fallback) else str(choice)


def candidates(tokens: int, rows: int) -> Iterator[sm80_packed_gemm.Schedule | heuristics.Fallback]:
    """Those that have a chance: splits only while the grid is small."""
    if not MAX_DECODE_TOKENS < tokens <= MOST_CANDIDATE_TOKENS:
        return
    yield heuristics.Fallback.UNPACK
    for block in (block for block in BLOCKS if block.tokens < tokens + 64):
        for schedule in (sm80_packed_gemm.Schedule(block, n, n) for n in sm80_packed_gemm.SPLITS):
            blocks = schedule.tiles(tokens, rows) * schedule.splits
            if schedule.splits == 1 or blocks <= 4 * devices.gpu(0).multiprocessors:
                yield schedule


def time_shape(rows: int, columns: int) -> Iterator[tuple[int, str, Times]]:
    weight = gaussian(rows, columns, 0.02, DEVICE)
    first = ops.pack(weight)
    plain = [weight.clone() for _ in range(timer.copies_past_l2(first.nbytes))]
    packed = [ops.PackedWeight(first.data.clone(), first.shape) for _ in plain]

    def in_turn(fill: Callable[..., None], gemm: heuristics.Gemm) -> timer.Call:
        return lambda i: fill(gemm.x, [packed[i]], None, gemm.outs)

    for tokens in TOKEN_COUNTS:
        x = gaussian(tokens, columns, 1, DEVICE)
        out = x.new_empty(tokens, rows)
        gemm = heuristics.Gemm(x, [first], [out], None)
        chosen = heuristics.choose(devices.gpu(0), gemm)
        calls = {"cuBLAS": lambda i, x=x, out=out: torch.mm(x, plain[i].T, out=out)}
        for choice in (chosen, *candidates(tokens, rows)):
            calls[describe(choice)] = in_turn(runtime.prepare(0, gemm, choice), gemm)
        yield tokens, describe(chosen), benchmark(calls, out, len(plain), tokens)


def bench_linear() -> None:
    rows = [("weight", "tokens", "cuBLAS", "chosen", "", "best without overlap", "")]
    found: dict[int, list[tuple[tuple[float, float], ...]]] = {n: [] for n in TOKEN_COUNTS}
    for shape in SHAPES:
        for tokens, chosen, times in time_shape(*shape):
            stock = times.pop("cuBLAS")
            best = min(times, key=lambda name, times=times: times[name][1])
            ours = shown(times[chosen]), chosen, shown(times[best]), best
            rows.append(("x".join(map(str, shape)), tokens, shown(stock), *ours))
            found[tokens].append((stock, times[chosen], times[best]))
    print(text.table(rows), "\n\nSpeed-up over cuBLAS, as the geometric mean of those weights:")
    rows = [("tokens", "chosen", "best", "floor", "")]
    for tokens, cases in found.items():
        chosen, best = (
            tuple(statistics.geometric_mean(c[0][k] / c[i][k] for c in cases) for k in (0, 1))
            for i in (1, 2)
        )
        floor = next(floor for most, floor in FLOORS if tokens <= most)
        verdict = "met" if min(chosen) >= floor else "MISSED"
        rows.append((tokens, shown(chosen, 2), shown(best, 2), floor, verdict))
    print(text.table(rows))


def bench_gemm() -> None:
    tokens, rows, columns = GEMM_SIZES
    gpu = devices.gpu(0)
    x = gaussian(tokens, columns, 1, DEVICE)
    weight = gaussian(rows, columns, 0.02, DEVICE)
    weights = [weight.clone() for _ in range(timer.copies_past_l2(weight.nbytes))]
    out = x.new_empty(tokens, rows)
    schedules = {"chosen": heuristics.choose_plain_schedule(gpu, x, weight, out, SEGMENTS)}
    fitting = (block for block in GEMM_BLOCKS if block.shared_bytes <= gpu.shared_bytes)
    schedules |= {str(block): plain_gemm.Schedule(block=block) for block in fitting}
    calls = {"cuBLAS": lambda i: torch.mm(x, weights[i].T, out=out)}
    for name, schedule in schedules.items():
        fill = plain_gemm.prepare(0, x, weight, out, SEGMENTS, schedule)
        calls[name] = lambda i, fill=fill: fill(x, weights[i], None, out)
    times = benchmark(calls, out, len(weights), tokens)
    print(f"The deterministic GEMM at {tokens} x {rows} x {columns}:")
    ratios = {name: max(t[k] / times["cuBLAS"][k] for k in (0, 1)) for name, t in times.items()}
    print(text.table([(name, shown(times[name]), f"{ratios[name]:.2f}x") for name in times]))
    print(
        f"The ceiling of {GEMM_CEILING}x is",
        "met" if ratios["chosen"] <= GEMM_CEILING else "MISSED",
    )


def bench_experts() -> None:
    """Against each other only: `kernel-routes bench packed-experts` has the engines' kernels."""
    experts, _, hidden = EXPERTS
    weights = [ops.pack(each) for each in example_weights(*EXPERTS, DEVICE)]
    hows = (Tile(2, 32, 3, segments=2), *(block for block in BLOCKS if block.row_tiles == 2))
    rows = [("tokens", "chosen", *map(str, hows))]
    for tokens in EXPERT_TOKEN_COUNTS:
        scores, ids = gaussian(tokens, experts, 1, DEVICE).float().topk(TOP_K)
        call = Experts(gaussian(tokens, hidden, 1, DEVICE), *weights, scores.softmax(-1), ids.int())
        out = torch.empty_like(call.x)
        choices = {"chosen": None} | {str(how): moe_heuristics.Choice(how, how) for how in hows}
        fills = {n: partial(moe_runtime.prepare(0, call, c), out, call) for n, c in choices.items()}
        times = benchmark({n: lambda _, f=f: f() for n, f in fills.items()}, out, 1, tokens)
        rows.append((tokens, *(f"{without_overlap:.0f}" for _, without_overlap in times.values())))
    print(f"Qwen3-30B-A3B's experts, packed, with uniform routing:\n{text.table(rows)}")


def main() -> None:
    parts = {"linear": bench_linear, "gemm": bench_gemm, "experts": bench_experts}
    if unknown := set(sys.argv[1:]) - parts.keys():
        raise SystemExit(f"No part is called {unknown.pop()!r}. Choose from: {', '.join(parts)}.")
    gpu = devices.gpu(0)
    limits = f"sm_{gpu.arch}'s kernels, in {gpu.shared_bytes >> 10} KiB of shared memory"
    print(f"{torch.cuda.get_device_name()} running {limits}")
    for name in sys.argv[1:] or parts:
        print()
        parts[name]()


if __name__ == "__main__":
    main()
