"""packed-linear in vLLM."""

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.linear import vllm as linear
from kernel_routes.routes.packed_linear.model import PackedLinear

HOOKS = linear.HOOKS


def adopt(route: str, loaded: LoadedModel) -> PackedLinear:
    return PackedLinear(loaded, linear.find_layers(loaded))
