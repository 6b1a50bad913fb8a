"""gated-residual in SGLang, whose `mix` tries its fused kernels and then a function it holds."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.errors import RouteError
from kernel_routes.routes.gated_residual import model
from kernel_routes.routes.gated_residual.model import GatedResidual, Site

_MARK = "_kernel_routes_gated"


def _is_fused_supported(
    original: Callable[..., bool], hyper_input_normed: Tensor, w_down: Tensor, *args: Any
) -> bool:
    return not getattr(w_down, _MARK, False) and original(hyper_input_normed, w_down, *args)


def _mix(site: Site, xn: Tensor, *_: Any) -> Tensor:
    return site.mix(site.down(xn)[0], xn)


_MODULE = "sglang.srt.layers.hyperconnection"
HOOKS = (Hook(f"{_MODULE}:fused_hc_mix_supported", _is_fused_supported),)


def _sites(loaded: LoadedModel) -> list[Site]:
    from sglang.srt.layers import hyperconnection

    return [
        Site(name, module, "input_mix_weight_down", round_sums=False)
        for name, module in loaded.model.named_modules()
        if isinstance(module, hyperconnection.GatedResidual)
        and hasattr(module, "input_mix_weight_up")
    ]


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(_sites(loaded))


def attach(route: str, loaded: LoadedModel) -> GatedResidual:
    sites = _sites(loaded)
    for site in sites:
        for name in ("_mix_compute", "_jit_mix_ok"):
            if name not in vars(site.module):
                raise RouteError(f"This engine has no hook target {_MODULE}:GatedResidual.{name}.")
    running = GatedResidual(route, loaded, sites)
    for site in running.served:
        site.module._jit_mix_ok = False
        site.module._mix_compute = partial(_mix, site)
        setattr(site.module.input_mix_weight_down.weight, _MARK, True)
    return running
