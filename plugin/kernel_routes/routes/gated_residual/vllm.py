"""gated-residual in vLLM."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.gated_residual import model
from kernel_routes.routes.gated_residual.model import GatedResidual, Site


def _down_and_inject(original: Callable[..., Any], module: Any, xn: Tensor) -> Any:
    site = model.find(module)
    return original(module, xn) if site is None else site.down(xn)


def _up_gate_mix(
    original: Callable[..., Tensor], module: Any, lowrank: Tensor, xn: Tensor
) -> Tensor:
    site = model.find(module)
    return original(module, lowrank, xn) if site is None else site.mix(lowrank, xn)


# The package exports another class under this name.
_CLASS = "vllm.models.qwen4_exp.nvidia.hyperconnection:GatedResidual"
HOOKS = (
    Hook(f"{_CLASS}._down_and_inject", _down_and_inject, ("xn",)),
    Hook(f"{_CLASS}._up_gate_mix", _up_gate_mix, ("lowrank", "xn")),
)


def _sites(loaded: LoadedModel) -> list[Site]:
    from vllm.models.qwen4_exp.nvidia import hyperconnection

    sites = []
    for name, module in loaded.model.named_modules():
        if isinstance(module, hyperconnection.GatedResidual):
            down = "input_mix_weight_down" + ("_block_inject" if module.use_combine else "")
            sites.append(Site(name, module, down, round_sums=True))
    return sites


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(_sites(loaded))


def attach(route: str, loaded: LoadedModel) -> GatedResidual:
    return GatedResidual(route, loaded, _sites(loaded))
