"""on-policy on a planned model. It reads no weights of its own."""

from collections.abc import Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.errors import RouteError
from kernel_routes.kernels.attention import rope
from kernel_routes.kernels.norm import logsumexp
from kernel_routes.layers.attention import shape
from kernel_routes.models.common import matching, structure
from kernel_routes.planning.layers import Kind
from kernel_routes.planning.model import Estimate, PlannedModel


def _unsupported_reason(model: PlannedModel) -> str | None:
    config, engine = model.text_config, model.engine
    if model.config.quantization:
        return "it is quantized"
    if (model_type := model.config.values["model_type"]) not in matching.matched_types():
        return matching.unmatched_type_reason(model_type)
    if reason := matching.unsupported_reason(config):
        return reason
    if reason := matching.unsupported_tie_reason(config, engine):
        return reason
    decoder = matching.decoder_of(config)
    ignored = decoder.ignored_bias_settings.get(engine)
    if ignored and getattr(config, ignored, False):
        return f"its config sets {ignored}, and {engine} drops such a bias"
    has_both_kinds = any(model.of_kind(Kind.EXPERTS)) and any(
        "shared_expert" not in layer.name for layer in model.of_kind(Kind.ACTIVATION)
    )
    if has_both_kinds and engine in decoder.experts_in_every_layer:
        return f"some of its layers have no experts, and {engine} builds every layer with them"
    head_size = structure.head_size(config)
    return shape.unsupported_reason(model.dtype, head_size, head_size, is_packed=False)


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
    yield logsumexp.kernel_spec(model.dtype)
    yield logsumexp.kernel_spec(torch.float32)
