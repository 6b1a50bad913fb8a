"""Moves a layer of vLLM's experts to the Triton backend, and back.

Most of vLLM's backends pad the weights, and reorder them after each load. Triton's does neither.
Every layer is built as vLLM wants it, and only one that the route has decided to serve is moved.
"""

from typing import Any, NamedTuple

import torch

_ATTRIBUTE = "_kernel_routes_stock_backend"


class _Backend(NamedTuple):
    name: Any
    experts_class: type
    inner: int  # With the backend's padding.


def triton() -> tuple[Any, type]:
    from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle

    name = oracle.UnquantizedMoeBackend.TRITON
    (experts_class,) = oracle.backend_to_kernel_cls(name)
    return name, experts_class


def unpadded_inner(config: Any) -> int:
    return int(config.intermediate_size // config.moe_parallel_config.tp_size)


def _recreate_weights(module: Any, inner: int) -> None:
    from vllm.model_executor.model_loader import utils as loader

    config = module.moe_config
    config.intermediate_size_per_partition = inner
    module.intermediate_size_per_partition = inner
    with torch.device(module.w2_weight.device):
        module.quant_method.create_weights(
            layer=module,
            num_experts=config.num_local_experts,
            hidden_size=config.hidden_dim,
            intermediate_size_per_partition=inner,
            params_dtype=module.params_dtype,
            weight_loader=module.weight_loader,
            global_num_experts=config.num_experts,
        )
        module._flag_padding_for_reload()
        loader.record_metadata_for_reloading(module)  # This name is hooked for freed weights.


def use_triton(module: Any) -> None:
    """Call this before any weight is loaded."""
    method = module.quant_method
    if method.unquantized_backend.name == "TRITON":
        return
    stock = _Backend(method.unquantized_backend, method.experts_cls, module.w2_weight.shape[2])
    vars(module)[_ATTRIBUTE] = stock
    method.unquantized_backend, method.experts_cls = triton()
    inner = unpadded_inner(module.moe_config)
    if stock.inner != inner:
        _recreate_weights(module, inner)


@torch.no_grad()
def _pad(module: Any, padded_inner: int) -> None:
    loaded = dict(module.named_parameters(recurse=False))
    inner = module.w2_weight.shape[2]
    _recreate_weights(module, padded_inner)
    module.w2_weight.zero_()[:, :, :inner] = loaded["w2_weight"]
    for name in loaded.keys() & {"w13_weight", "w13_bias"}:
        gate_and_up = getattr(module, name).zero_().unflatten(1, (2, padded_inner))
        gate_and_up[:, :, :inner] = loaded[name].unflatten(1, (2, inner))
    if "w2_bias" in loaded:
        module.w2_bias.copy_(loaded["w2_bias"])


def was_moved(module: Any) -> bool:
    return _ATTRIBUTE in vars(module)


def use_stock(module: Any) -> None:
    """Undoes `use_triton` on a loaded layer, whose weights are plain tensors again."""
    stock = vars(module).pop(_ATTRIBUTE)
    method = module.quant_method
    method.unquantized_backend = stock.name
    method.experts_cls = stock.experts_class
    if stock.inner != module.w2_weight.shape[2]:
        _pad(module, stock.inner)
    method.moe_kernel = None  # With a kernel in place, vLLM would treat this as a weight update.
    method.process_weights_after_loading(module)
