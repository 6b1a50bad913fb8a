"""A CPU platform for verl, which ships none. VERL_USE_EXTERNAL_MODULES loads it in each process."""

import contextlib
from typing import Any

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


def _nothing(*_: Any, **__: Any) -> int:
    return 0


class _Device:
    """As much of `torch.cuda` as verl calls."""

    synchronize = empty_cache = ipc_collect = set_device = reset_peak_memory_stats = _nothing
    memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = _nothing
    manual_seed = manual_seed_all = _nothing

    def is_available(self) -> bool:
        return False

    def current_device(self) -> str:
        return "cpu"

    def get_device_name(self, *_: Any) -> str:
        return "CPU"

    def mem_get_info(self) -> tuple[int, int]:
        return 1, 1


@PlatformRegistry.register("cpu")
class Cpu(PlatformCUDA):
    """Ray is told that there is a GPU, since verl places its workers by that resource."""

    device_name = vendor_name = "cpu"
    device_module = _Device()
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "HARNESS_VISIBLE_DEVICES"

    def rollout_env_vars(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ""}  # Only then does vLLM take Triton with no driver.

    def is_ipc_supported(self) -> bool:
        return False

    def nvtx_range(self, _: str) -> Any:
        return contextlib.nullcontext()


def _init_gloo(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
    """verl names a backend for the CPU and another for the device, and torch takes only one."""
    _init_process_group("gloo", *args, **kwargs)


set_platform(Cpu())
# The reference model is offloaded, and only a GPU's driver pins memory.
torch.Tensor.pin_memory = lambda tensor: tensor
_init_process_group = torch.distributed.init_process_group
torch.distributed.init_process_group = _init_gloo
