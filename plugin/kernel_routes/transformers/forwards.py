"""What a patched model's modules run in place of their own forward methods."""

import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes import ops, selection
from kernel_routes.cuda.device import arch_name
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import DTYPES
from kernel_routes.layers import fingerprints
from kernel_routes.layers.attention import rotary, shape
from kernel_routes.models.common import matching, structure
from kernel_routes.ops import gradients
from kernel_routes.ops.prefill_attention import prefill_attention
from kernel_routes.ops.rope import rope
from kernel_routes.ops.sigmoid_gate import sigmoid_gate
from kernel_routes.transformers.sequences import Sequences

# If set, the head returns this function of its input, its weight and whether its logits are FP32.
# It must run inside the head's forward, since FSDP gathers the weight only there.
INSTEAD_OF_LOGITS = contextvars.ContextVar[Callable[[Tensor, Tensor, bool], Any] | None](
    "instead_of_logits", default=None
)

FP32_LOGITS = "_kernel_routes_fp32_logits"  # An attribute of the head.

# What reaches the decoder. Transformers would pass any other keyword on, or drop it.
_KEYWORDS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "sequences", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),  # For the loss.
}
_ONLY_VALUES = {"is_causal": True, "output_attentions": False}


def whole(weight: Tensor) -> Tensor:
    if hasattr(weight, "device_mesh"):
        raise RouteError(
            "A patched model cannot multiply a DTensor. Shard it with fully_shard, not a TP plan."
        )
    return weight


def _check_keywords(kwargs: dict[str, Any]) -> None:
    if any(kwargs.get(name) is not None for name in ("cache", "past_key_values")):
        raise RouteError("A patched model scores whole sequences. Sample from the server instead.")
    for name, value in kwargs.items():
        if not (name in _KEYWORDS or value is None or value is _ONLY_VALUES.get(name)):
            raise RouteError(f"This call cannot match a server: it sets {name}. Leave that out.")


def _require_kernels(device: torch.device, head_size: int) -> None:
    if device.type == "cpu":
        return
    target = selection.Target(arch=arch_name(device))
    if reason := selection.unsupported_reason(selection.find("on-policy"), target):
        raise RouteError(f"This model cannot match a server: {reason}.")
    if reason := shape.unsupported_reason(torch.bfloat16, head_size, head_size, is_packed=False):
        raise RouteError(f"This model cannot match a server: {reason}.")


def before_decoder(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Finds the sequences once. Transformers hands the keyword on to each attention block."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    _check_keywords(kwargs)
    if (tokens := kwargs.get("inputs_embeds")) is not None:
        kwargs["inputs_embeds"] = gradients.autocast(tokens)
    elif (tokens := kwargs.get("input_ids")) is None:
        return (), kwargs  # Transformers has the message for this.
    _require_kernels(tokens.device, structure.head_size(module.config))
    if kwargs.get("sequences") is None:
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        kwargs["sequences"] = Sequences(tokens, mask, positions, kwargs)
    ready_mask = tokens.new_empty((0, 0, 0, 0))  # With four dimensions, no mask is built.
    if matching.decoder_of(module.config).delta_net:
        ready_mask = dict.fromkeys(module.config.layer_types, ready_mask)
    return (), kwargs | {"attention_mask": ready_mask, "use_cache": False}


def embedding(module: nn.Embedding, ids: Tensor, *, scale: float | None = None) -> Tensor:
    """The residual stream has the server's type from the start."""
    out = gradients.autocast(nn.Embedding.forward(module, ids))
    if out.dtype not in DTYPES:
        raise TypeError(
            f"The server runs in bfloat16 or float16, and this model in {out.dtype}. Load it in "
            "the server's type, or call it under torch.autocast."
        )
    return out if scale is None else out * torch.tensor(scale, dtype=out.dtype, device="cpu")


def linear(module: nn.Linear, x: Tensor) -> Tensor:
    return ops.deterministic_linear(x, whole(module.weight), module.bias)


def head(module: nn.Linear, x: Tensor) -> Any:
    fp32 = vars(module).get(FP32_LOGITS, False)
    weight = whole(module.weight)
    if fp32:  # A server's weight has the model's type, even where the trainer's is FP32.
        weight = weight.to(gradients.autocast(x).dtype)
    if instead := INSTEAD_OF_LOGITS.get():
        return instead(x, weight, fp32)
    return ops.deterministic_linear(x, weight, out_dtype=torch.float32 if fp32 else None)


def norm(module: Any, x: Tensor, *, eps: float, zero_centered: bool) -> Tensor:
    return ops.rms_norm(x, module.weight, eps, zero_centered=zero_centered)


def mlp(module: Any, x: Tensor, *, gelu_tanh: bool) -> Any:
    halves = torch.cat((module.gate_proj(x), module.up_proj(x)), dim=-1)
    activate = ops.gelu_tanh_and_mul if gelu_tanh else ops.silu_and_mul
    return module.down_proj(activate(halves))


def router(
    module: Any, x: Tensor, *, top_k: int, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    logits = ops.deterministic_linear(x.flatten(0, -2), whole(module.weight))
    return logits, *ops.deterministic_routing(logits, top_k, renormalize)


def experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return ops.deterministic_experts(x, whole(module.gate_up_proj), module.down_proj, weights, ids)


def self_attention(
    module: Any,
    hidden_states: Tensor,
    *,
    is_gated: bool,
    window: int | None,
    rope_settings: rotary.Settings,
    sequences: Sequences,
    **_: Any,
) -> tuple[Tensor, None]:
    if module.training and module.attention_dropout:
        raise RouteError("The server has no attention_dropout. Set it to 0.")
    x = sequences.real_rows(hidden_states)
    by_head = (-1, module.head_dim)
    q, k, v = module.q_proj(x), module.k_proj(x), module.v_proj(x)
    fingerprints.note(module, q_proj=q, k_proj=k, v_proj=v)
    if is_gated:
        q, gate = q.unflatten(1, (-1, 2, module.head_dim)).unbind(2)
    if hasattr(module, "q_norm"):
        q = module.q_norm(q.view(len(x), *by_head)).flatten(1)
        k = module.k_norm(k.unflatten(1, by_head)).flatten(1)
    length = 1 << max(sequences.lengths).bit_length()  # Powers of two keep the tables few.
    angles = rotary.angles_of(rope_settings, module.head_dim)
    table = rotary.table(angles, length, q.dtype, q.device)
    q, k = rope(q, k, sequences.positions, table, module.head_dim)
    fingerprints.note(module, q_rope=q, k_rope=k)
    q, k, v = (rows.unflatten(1, by_head) for rows in (q, k, v))
    starts = sequences.starts
    out = prefill_attention(q, k, v, starts, starts, scale=module.scaling, window=window)
    if is_gated:
        out = sigmoid_gate(out, gate)
    return sequences.padded(module.o_proj(out.flatten(1)), hidden_states), None
