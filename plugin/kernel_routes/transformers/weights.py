"""What a trainer sends to its server."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.formats.stored import DTYPES
from kernel_routes.transformers import checks, lora
from kernel_routes.transformers.patching import require_patched


def _adapters_by_weight(model: nn.Module) -> dict[int, list[Any]]:
    """From the outermost in, which is the order in which a forward merges them."""
    found = defaultdict[int, list[Any]](list)
    layers: list[Any] = [module for module in model.modules() if lora.is_layer(module)]
    for layer in filter(lora.active_adapters, layers):
        weight = getattr(layer.get_base_layer(), lora.weight_name(layer))
        found[id(weight)].append(layer)
    return found


def _gathered(tensor: Any) -> Tensor:
    if hasattr(tensor, "device_mesh"):  # FSDP may keep the shard on the host.
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    whole: Tensor = tensor.detach()
    return whole


@torch.no_grad()
def server_weights(
    model: nn.Module, dtype: torch.dtype = torch.bfloat16
) -> Iterator[tuple[str, Tensor]]:
    """A patched model's whole weights by their plain names, one at a time, with LoRA merged in.

    `dtype` is the server's. The model is not changed. Under FSDP2, every rank must take them all.
    """
    if dtype not in DTYPES:
        raise TypeError(f"A server runs in bfloat16 or float16, not {dtype}.")
    inner = require_patched(model)
    checks.missing_forwards(inner)  # It raises for what cannot be merged.
    for module in model.modules():
        if reshard := getattr(type(module), "reshard", None):  # FSDP may hold a gathered copy.
            reshard(module)
    adapters = _adapters_by_weight(inner)
    sent = set()
    for name, tensor in inner.state_dict(keep_vars=True).items():
        if ".lora_" in name or id(tensor) in sent:
            continue
        sent.add(id(tensor))
        weight = _gathered(tensor)
        for layer in adapters.get(id(tensor), ()):
            weight = lora.merged(weight, *lora.factors(layer, dtype, _gathered), dtype)
        yield name.replace(".base_layer", ""), weight
