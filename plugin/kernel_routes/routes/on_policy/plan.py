"""on-policy on a planned model. It reads no weights of its own."""

from collections.abc import Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.errors import RouteError
from kernel_routes.kernels.attention import rope
from kernel_routes.kernels.norm import logsumexp
from kernel_routes.layers.attention import flash
from kernel_routes.models import families
from kernel_routes.planning.layers import Kind
from kernel_routes.planning.model import Estimate, PlannedModel

# A server finds these by comparing the layers that it has built.
_DROPPED_BIASES = {
    ("sglang", "llama"): "mlp_bias",
    ("vllm", "qwen3"): "attention_bias",
    ("vllm", "qwen3_moe"): "attention_bias",
}


def _unsupported_reason(model: PlannedModel) -> str | None:
    config, arch = model.text_config, f"sm_{model.gpu.arch}" if model.gpu else "cpu"
    if model.config.quantization:
        return "it is quantized"
    if reason := families.unsupported_reason(config):
        return reason
    dropped = _DROPPED_BIASES.get((model.engine, config.model_type))
    if dropped and getattr(config, dropped, False):
        return f"its config sets {dropped}, and {model.engine} drops such a bias"
    has_both_kinds = any(model.of_kind(Kind.EXPERTS)) and any(model.of_kind(Kind.ACTIVATION))
    if model.engine == "sglang" and has_both_kinds:
        return "some of its layers have no experts, and sglang builds every layer with them"
    usual = config.hidden_size // config.num_attention_heads
    return flash.unsupported_reason(arch, getattr(config, "head_dim", None) or usual)


def estimate(route: str, model: PlannedModel) -> Estimate:
    if reason := _unsupported_reason(model):
        raise RouteError(f"A trainer cannot match this model: {reason}.")
    found = Estimate()
    if model.ranks > 1 and any(model.of_kind(Kind.EXPERTS)):
        found.notes.append(
            f"{route} needs expert parallelism at TP {model.ranks}, and this assumes it: "
            f"the server starts only with {model.expert_parallel_flag}."
        )
    return found


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    yield rope.kernel_spec(model.dtype)
    yield from map(logsumexp.kernel_spec, (model.dtype, torch.float32))
