"""The hardware and the versions that a result depends on."""

import os
import platform
from collections.abc import Iterable, Iterator

import torch

import kernel_routes
from kernel_routes.cuda.device import arch_name
from kernel_routes.packages import version as package_version

_PACKAGES = ("triton", "vllm", "sglang", "flashinfer-python", "cuda-bindings", "nvidia-cuda-nvrtc")


def probe_hardware(device: str | None) -> Iterator[dict[str, str]]:
    """A job, since the main process leaves the GPU alone. Falls back to the CPU."""
    if device == "cpu" or not torch.cuda.is_available():
        name = f"{platform.machine()} CPU, {os.cpu_count()} cores"
        yield {"device": "cpu", "arch": "cpu", "name": name}
    else:
        arch = arch_name(torch.device("cuda"))
        yield {"device": "cuda", "arch": arch, "name": torch.cuda.get_device_name()}


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "kernel-routes": kernel_routes.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    found |= {name: package_version(name) for name in sorted({*_PACKAGES, *packages} - set(found))}
    return {name: version for name, version in found.items() if version is not None}
