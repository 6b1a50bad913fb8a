"""norm-activation on a planned model."""

from collections.abc import Iterable, Iterator

from kernel_routes import selection
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.gemm import runtime
from kernel_routes.kernels.norm import act_and_mul, rms_norm
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.layers.fusion.mlp import GEMM
from kernel_routes.layers.fusion.rope import IS_FUSED
from kernel_routes.planning.layers import Kind, Layer
from kernel_routes.planning.model import Estimate, PlannedModel
from kernel_routes.routes.norm_activation.model import (
    NOTHING_PACKED,
    OF_QUERIES_AND_KEYS,
    QUANTIZED,
    WITH_ROPE,
)
from kernel_routes.routes.norm_activation.vllm import fused_by
from kernel_routes.tiles import SEGMENTS

_GELU_TANH = "gelu_pytorch_tanh"


def _block(layer: Layer) -> str:
    return layer.name.rpartition(".")[0]


def _is_beside(layer: Layer, others: Iterable[str]) -> bool:
    return any(name.startswith(f"{_block(layer)}.") for name in others)


def _unsupported_reason(layer: Layer, model: PlannedModel, quantized: list[str]) -> str | None:
    is_in_attention = "self_attn" in layer.name
    feeds_a_layer = _block(layer) != "model" and not layer.name.endswith(OF_QUERIES_AND_KEYS)
    if feeds_a_layer and _is_beside(layer, quantized):
        return QUANTIZED
    if layer.kind is Kind.ACTIVATION:
        is_known = layer.activation in ("silu", "swish", _GELU_TANH)
        return None if is_known else f"its activation is {layer.activation}"
    if layer.name in model.fused_norms:
        return IS_FUSED
    has_kernel = model.gpu is not None or model.engine == "sglang"
    is_in_rope = has_kernel and model.engine in model.family.qk_norms_in_rope
    is_called = selection.is_listed("on-policy")  # By that route's attention.
    if is_in_rope and not is_called and layer.name.endswith(OF_QUERIES_AND_KEYS):
        return WITH_ROPE
    # By default, on Hopper and on sm_100 to sm_103.
    fuses = model.engine == "vllm" and model.gpu and 90 <= model.gpu.arch < 110
    if fuses and model.ranks > 1 and not (model.is_invariant or is_in_attention):
        return fused_by("fuse_allreduce_rms")
    return None


def estimate(route: str, model: PlannedModel) -> Estimate:
    found = Estimate()
    quantized = [layer.name for layer in model.of_kind(Kind.LINEAR) if layer.bits < 16]
    for layer in model.of_kind(Kind.NORM, Kind.ACTIVATION):
        if reason := _unsupported_reason(layer, model, quantized):
            found.declined[layer.name] = reason
        elif selection.is_left_to_auto(route) and not _is_beside(layer, model.stored):
            found.declined[layer.name] = NOTHING_PACKED
        else:
            found.served[layer.name] = layer.nbytes
    return found


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    """For declined layers too, since a flag such as --enforce-eager hands them to the route."""
    fused = {}
    for layer in model.of_kind(Kind.NORM):
        yield rms_norm.kernel_spec(model.dtype, layer.shapes[0][0])
    for layer in model.of_kind(Kind.ACTIVATION):
        is_gelu = layer.activation == _GELU_TANH
        yield act_and_mul.kernel_spec(model.dtype, gelu_tanh=is_gelu)
        if weight := model.stored.get(f"{_block(layer)}.{GEMM}"):
            kind = Activation.GELU_TANH if is_gelu else Activation.SILU
            fused[weight.shape, kind] = weight
    for (_, kind), weight in fused.items():
        runtime.preload_activated(weight, SEGMENTS if model.is_invariant else None, kind)
