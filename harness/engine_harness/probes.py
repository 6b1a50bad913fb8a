"""What tests and benchmarks measure or force inside a worker, in either engine.

HARNESS_GPU_TURN   A file to lock. Workers then import side by side, and take the GPU in turns.
HARNESS_GPU_BYTES  The most that torch may hold on the GPU.
HARNESS_STARVE     A folder. While it holds a file named by a rank, no patch can grow on that rank.
HARNESS_OVERFLOW_ENTRIES  For each rank, the overflow pool's entries on the device, as in `64,16`.
HARNESS_SEEDED_WEIGHTS  Dummy weights are those of seeded_weights.py.
HARNESS_COLLECTIVES  Reports count the calls of each kind of collective.
HARNESS_PLANS  Reports list the batches for which the host planned attention.
HARNESS_GPU_PROFILE  vLLM's CPU worker scores a pass with no KV cache, as its GPU worker does.
HARNESS_STEP_TIMER  See step_timer.py.
HARNESS_FAULTS  See faults.py.
"""

import fcntl
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from engine_harness import faults, seeded_weights, step_timer
from kernel_routes.engines import route_reports
from kernel_routes.engines.hooks import Hook, install_on_import

LOADED = r"Harness: loaded in ([\d.]+) s, with a peak of (\d+) bytes, and holds (\d+)"
_TAKE_GPU = {
    "vllm": "vllm.v1.worker.gpu_worker:Worker.init_device",
    "sglang": "sglang.srt.model_executor.model_runner:ModelRunner.__init__",
}
_LOAD = {
    "vllm": "vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model",
    "sglang": "sglang.srt.model_loader.loader:DefaultModelLoader.load_model",
}
_COLLECTIVES = {
    "all-reduce": "torch.distributed:all_reduce",
    "all-to-all": "torch.distributed:all_to_all_single",
    "own gather": "kernel_routes.comm.gatherer:Gatherer.try_gather_into",
}
_collectives = Counter[str]()
_plans: list[int] = []  # The longest query of each batch that the host planned attention for.
_RELEASE_SECONDS = 2  # The driver frees the last worker's memory after its lock has gone.


def _in_turn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fcntl.flock(os.open(os.environ["HARNESS_GPU_TURN"], os.O_CREAT), fcntl.LOCK_EX)
    time.sleep(_RELEASE_SECONDS)
    return original(*args, **kwargs)


def _measure_load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if limit := os.environ.get("HARNESS_GPU_BYTES"):
        torch.cuda.set_per_process_memory_fraction(int(limit) / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    model = original(*args, **kwargs)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    peak = torch.cuda.max_memory_reserved()
    held = sum(_nbytes(parameter) for parameter in model.parameters())
    print(f"Harness: loaded in {seconds:.3f} s, with a peak of {peak} bytes, and holds {held}")
    return model


def _nbytes(parameter: torch.Tensor) -> int:
    from kernel_routes.weights.freed_tensor import values_of

    values = values_of(parameter)
    return values.buffer.stored.nbytes if values and values.buffer else parameter.nbytes


def _starve(original: Callable[..., None], packed: Any, found: Any) -> None:
    rank = torch.distributed.get_rank()
    if (
        found.nbytes > 1.1 * packed.nbytes
        and Path(os.environ["HARNESS_STARVE"], str(rank)).exists()
    ):
        raise torch.OutOfMemoryError(f"Rank {rank} is being starved.")
    original(packed, found)


def _size_pool(original: Callable[..., Any], head_size: int, _: int, device: Any) -> Any:
    entries = os.environ["HARNESS_OVERFLOW_ENTRIES"].split(",")[torch.distributed.get_rank()]
    return original(head_size, int(entries), device)


@torch.inference_mode()
def _profile_as_on_a_gpu(original: Callable[..., Any], worker: Any) -> Any:
    from vllm.v1.worker.cpu import logprob

    available = original(worker)
    runner = worker.model_runner
    _, hidden_states = runner._dummy_run(runner.max_num_tokens, skip_attn=True, is_profile=True)
    logits = runner.model.compute_logits(hidden_states)
    logprob.compute_token_logprobs(logits, logits.argmax(1, keepdim=True))
    return available


def _count(kind: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _collectives[kind] += 1
    return original(*args, **kwargs)


_COUNTERS = [Hook(target, functools.partial(_count, kind)) for kind, target in _COLLECTIVES.items()]


def _record_plan(original: Callable[..., Any], planner: Any, batch: Any) -> Any:
    _plans.append(batch.max_query_length)
    return original(planner, batch)


def register(engine: str) -> None:
    hooks = faults.hooks()
    if "HARNESS_GPU_TURN" in os.environ:
        hooks += Hook(_TAKE_GPU[engine], _in_turn), Hook(_LOAD[engine], _measure_load)
    if "HARNESS_STARVE" in os.environ:
        hooks.append(Hook("kernel_routes.formats.packed:PackedWeight.make_room", _starve))
    if "HARNESS_OVERFLOW_ENTRIES" in os.environ:
        hooks.append(Hook("kernel_routes.layers.attention.paged:OverflowPool", _size_pool))
    if "HARNESS_SEEDED_WEIGHTS" in os.environ:
        hooks.append(seeded_weights.HOOKS[engine])
    if "HARNESS_GPU_PROFILE" in os.environ and engine == "vllm":
        sizing = "vllm.v1.worker.cpu_worker:CPUWorker.determine_available_memory"
        hooks.append(Hook(sizing, _profile_as_on_a_gpu))
    if "HARNESS_STEP_TIMER" in os.environ:
        hooks.append(step_timer.HOOKS[engine])
    if "HARNESS_COLLECTIVES" in os.environ:
        hooks += _COUNTERS
    if "HARNESS_PLANS" in os.environ:
        hooks.append(Hook("kernel_routes.layers.attention.paged:Planner.plan", _record_plan))
    for hook in hooks:
        install_on_import(hook, required=True)


def reports() -> list[dict[str, Any]]:
    """The plugin's, each with torch's GPU memory, what was counted and the imported modules."""
    probed = {
        "gpu_bytes": torch.cuda.memory_reserved(),
        "collectives": dict(_collectives),
        "plans": list(_plans),
        "modules": sorted(name for name in list(sys.modules) if name.startswith("kernel_routes.")),
    }
    return [report | probed for report in route_reports()]
