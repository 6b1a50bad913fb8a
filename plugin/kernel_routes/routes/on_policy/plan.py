"""on-policy on a planned model. It reads no weights of its own."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.errors import RouteError
from kernel_routes.kernels import logsumexp, rope
from kernel_routes.planning.config import Config
from kernel_routes.planning.model import Forecast, PlannedModel
from kernel_routes.routes.on_policy import families, flash

# A server finds these by comparing the layers that it has built.
_DROPPED_BIASES = {
    ("sglang", "llama"): "mlp_bias",
    ("vllm", "qwen3"): "attention_bias",
    ("vllm", "qwen3_moe"): "attention_bias",
}


def _as_transformers_reads(config: Config) -> SimpleNamespace:
    """With its defaults, and with older files' RoPE settings under today's names."""
    values = {"hidden_act": "silu", "use_sliding_window": config.model_type == "llama"}
    values |= config.values
    given = values.get("rope_scaling") or values.get("rope_parameters")
    rope = given if isinstance(given, dict) else {}
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    share = {"partial_rotary_factor": values.get("partial_rotary_factor") or 1}
    return SimpleNamespace(**values | {"rope_parameters": share | rope | {"rope_type": kind}})


def forecast(route: str, model: PlannedModel) -> Forecast:
    config, arch = model.config, f"sm_{model.gpu.arch}" if model.gpu else "cpu"
    reason = families.obstacle(_as_transformers_reads(config))
    dropped = _DROPPED_BIASES.get((model.engine, config.model_type))
    if not reason and dropped and config.values.get(dropped):
        reason = f"its config sets {dropped}, and {model.engine} drops such a bias"
    if not reason:
        usual = config.count("hidden_size") // config.count("num_attention_heads")
        reason = flash.obstacle(arch, config.count("head_dim", default=usual))
    if reason:
        raise RouteError(f"A trainer cannot match this model: {reason}.")
    return Forecast()


def preload(model: PlannedModel, found: Forecast) -> Iterator[KernelSpec]:
    yield rope.kernel_spec(model.dtype)
    yield from map(logsumexp.kernel_spec, (model.dtype, torch.float32))
