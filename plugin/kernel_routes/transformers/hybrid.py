"""The patched forwards of gated delta nets, and of experts beside a shared one."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes import ops
from kernel_routes.layers.gdn import projections
from kernel_routes.ops import gradients
from kernel_routes.ops.gated_delta_net import gated_delta_net
from kernel_routes.ops.gated_norm import gated_rms_norm
from kernel_routes.ops.sigmoid_gate import sigmoid_gate
from kernel_routes.ops.sigmoid_routing import Settings, sigmoid_routing
from kernel_routes.transformers.forwards import whole
from kernel_routes.transformers.sequences import Sequences


def _project(module: Any, x: Tensor, *, is_interleaved: bool) -> projections.Projections:
    head_size = module.head_v_dim
    if is_interleaved:
        qkvz, ba = module.in_proj_qkvz(x), module.in_proj_ba(x)
        return projections.split_interleaved(qkvz, ba, head_size)
    qkv = module.in_proj_qkv(x)
    z = module.in_proj_z(x).unflatten(1, (-1, head_size))
    return projections.Projections(qkv, z, module.in_proj_a(x), module.in_proj_b(x))


def delta_net(
    module: Any, hidden_states: Tensor, *, is_interleaved: bool, sequences: Sequences, **_: Any
) -> Tensor:
    x = sequences.real_rows(hidden_states)
    qkv, z, a, b = _project(module, x, is_interleaved=is_interleaved)
    # Transformers may keep A_log in FP32. A server holds all three in the model's type.
    weights = module.conv1d.weight, module.A_log, module.dt_bias
    conv_weight, a_log, dt_bias = (whole(weight).to(qkv.dtype) for weight in weights)
    core = gated_delta_net(
        qkv, a, b, conv_weight[:, 0], a_log, dt_bias, sequences.starts, head_size=z.shape[2]
    )
    return sequences.padded(module.out_proj(module.norm(core, z).flatten(1)), hidden_states)


def gated_norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    return gated_rms_norm(x, gate, whole(module.weight), module.variance_epsilon)


def gated_moe(module: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states.flatten(0, -2)
    shared = sigmoid_gate(module.shared_expert(x), module.shared_expert_gate(x))
    _, weights, ids = module.gate(x)
    out: Tensor = module.experts(x, ids, weights) + shared
    return out.view_as(hidden_states)


def sigmoid_router(module: Any, x: Tensor, **settings: Any) -> tuple[Tensor, ...]:
    """Transformers keeps the weight in FP32. A server holds it in the model's type."""
    x = gradients.autocast(x).flatten(0, -2)
    weight = whole(module.weight).to(x.dtype)
    logits = ops.deterministic_linear(x, weight, out_dtype=torch.float32)
    return logits, *sigmoid_routing(logits, module.e_score_correction_bias, Settings(**settings))
