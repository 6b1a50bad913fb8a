"""on-policy on a planned model. It reads no weights of its own."""

from collections.abc import Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.errors import RouteError
from kernel_routes.kernels import logsumexp, rope
from kernel_routes.planning.model import Forecast, PlannedModel
from kernel_routes.routes.on_policy import families, flash


def forecast(route: str, model: PlannedModel) -> Forecast:
    config, arch = model.config, f"sm_{model.gpu.arch}" if model.gpu else "cpu"
    reason = families.family_obstacle(config.model_type)
    if not reason and config.quantization:
        reason = "it is quantized"
    if not reason:
        usual = config.count("hidden_size") // config.count("num_attention_heads")
        reason = flash.obstacle(arch, config.count("head_dim", default=usual))
    if reason:
        raise RouteError(f"A trainer cannot match this model: {reason}.")
    return Forecast()


def preload(model: PlannedModel, found: Forecast) -> Iterator[KernelSpec]:
    yield rope.kernel_spec(model.dtype)
    yield from map(logsumexp.kernel_spec, (model.dtype, torch.float32))
