"""The variables and arguments with which each engine runs, with a GPU or without."""

import os
import secrets
from pathlib import Path
from typing import Any

from kernel_routes import envs

_VLLM_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}
_FRAMEWORKS = ("trl", "verl")  # Each has an environment of its own, with vLLM.
_FRAMEWORKS_ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Only verl_main.py starts a Ray that stays on this machine.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, Ray then takes the loopback address.
}
_SMALL_ON_CPU: dict[str, dict[str, Any]] = {
    "vllm": {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    },
    "sglang": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "disable_overlap_schedule": True,
    },
}
_SMALL_ON_GPU: dict[str, dict[str, Any]] = {
    "vllm": {
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"cudagraph_capture_sizes": [4]},
    },
    "sglang": {
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "cuda_graph_bs_decode": [4],
        "disable_prefill_cuda_graph": True,
    },
}
_SMALL: dict[str, dict[str, Any]] = {
    "vllm": {
        "max_model_len": 128,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 128,
        "kv_cache_memory_bytes": 1 << 27,
    },
    "sglang": {
        "context_length": 128,
        "max_total_tokens": 1024,
        "max_running_requests": 4,
        "grammar_backend": "none",
        "random_seed": 0,  # As vLLM's is by default.
        "sleep_on_idle": True,  # An idle server would spin on a core that others need.
    },
}


def small_server(engine: str, *, gpu: bool) -> dict[str, Any]:
    """Arguments for a quick start on a small model."""
    return {**_SMALL[engine], **(_SMALL_ON_GPU if gpu else _SMALL_ON_CPU)[engine]}


def environment(engine: str, scratch: Path, *, gpu: bool) -> dict[str, str]:
    """This process's environment, with no route on and the engine kept on loopback."""
    dropped = {variable.name for variable in envs.REGISTRY}
    dropped |= {
        name for name in os.environ if name.startswith("RAY_")
    }  # They can name other hosts.
    values = {
        **{name: value for name, value in os.environ.items() if name not in dropped},
        "DO_NOT_TRACK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        f"{engine.upper()}_HOST_IP": "127.0.0.1",
        "PYTHONUNBUFFERED": "1",
    }
    if engine == "verl":  # Ray would leave its logs in /tmp, and a new token in the home folder.
        values |= {"RAY_TMPDIR": str(scratch), "RAY_AUTH_TOKEN": secrets.token_hex()}
        values |= {} if gpu else {"VERL_USE_EXTERNAL_MODULES": "engine_harness.verl_on_cpu"}
    if engine in _FRAMEWORKS:
        engine = "vllm"
        values |= _FRAMEWORKS_ON_LOOPBACK
    values.pop("PYTHONDONTWRITEBYTECODE", None)  # Uncached, the engines import far slower.
    if engine == "vllm":
        values["VLLM_NO_USAGE_STATS"] = "1"
    if not gpu:
        values["OMP_NUM_THREADS"] = "1"
        paths = values.get("PYTHONPATH"), str(Path(__file__).with_name("quick_start"))
        values["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if engine == "vllm":
            values |= _VLLM_CPU
        else:
            values["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
            # If NCCL loads, as it does beside a CUDA build of torch, CPU ranks try to use it.
            values["SGLANG_NCCL_SO_PATH"] = str(scratch / "no-nccl")
            # Each rank reads the host's free memory in its own time, while other servers start.
            values["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
    return values
