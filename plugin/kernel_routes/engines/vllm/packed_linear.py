"""packed-linear in vLLM."""

from kernel_routes.engines import packed_layer
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.packed_linear import PackedLinear
from kernel_routes.engines.vllm.linear_layers import find_layers, method_hooks

HOOKS = method_hooks(packed_layer.try_linear)


def adopt(route: str, loaded: LoadedModel) -> PackedLinear:
    return PackedLinear(loaded, find_layers(loaded))
