"""packed-linear in SGLang."""

from typing import Any

from torch import Tensor

from kernel_routes.engines import packed_layer
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.packed_linear import PackedLinear
from kernel_routes.engines.sglang.linear_layers import find_layers, method_hooks


def _try_head(lm_head: Any, x: Tensor, fp32: bool) -> Tensor | None:
    return None if fp32 else packed_layer.try_linear(lm_head, x, None)


HOOKS = method_hooks(packed_layer.try_linear, _try_head)


def adopt(route: str, loaded: LoadedModel) -> PackedLinear:
    return PackedLinear(loaded, find_layers(loaded))
