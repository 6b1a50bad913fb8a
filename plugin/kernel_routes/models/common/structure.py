"""The modules that Transformers builds from a config that `on-policy` matches.

The trainer checks its model against this tree before every pass. A server checks the engine's
model, and every weight update, against the same tree. Neither imports Transformers for it.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernel_routes.models.common import matching
from kernel_routes.models.common.spec import DeltaNet, ExpertBlock, Switch

Shape = tuple[int, ...]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Role(enum.Enum):
    EMBEDDING = enum.auto()
    LINEAR = enum.auto()
    HEAD = enum.auto()
    NORM = enum.auto()
    ATTENTION = enum.auto()
    DELTA_NET = enum.auto()
    GATED_NORM = enum.auto()
    MLP = enum.auto()
    MOE = enum.auto()  # A router and its experts.
    GATED_MOE = enum.auto()  # With a gate on its shared expert.
    ROUTER = enum.auto()
    SIGMOID_ROUTER = enum.auto()
    EXPERTS = enum.auto()
    CONTAINER = enum.auto()  # It calls its children, and adds the residual.
    UNUSED = enum.auto()  # In a patched model, nothing reads its result, or it has none.
    TOWER = enum.auto()  # It runs only on images, so its parts may be anything.


@dataclass(frozen=True)
class Module:
    role: Role
    classes: tuple[str, ...]  # The full names of those that it may have.
    children: Mapping[str, "Module"] = field(default_factory=dict)
    parameters: Mapping[str, Shape] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # Keywords of its patched forward.
    fp32_buffers: Mapping[str, Shape] = field(default_factory=dict)

    def named_modules(self, path: str = "") -> Iterator[tuple[str, "Module"]]:
        yield path, self
        for name, child in self.children.items():
            yield from child.named_modules(f"{path}.{name}" if path else name)


_SILU = Module(
    Role.UNUSED, ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")
)
_GELU_TANH = Module(Role.UNUSED, ("transformers.activations.GELUTanh",))


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _family_class(config: Any, ending: str) -> tuple[str]:
    package = config.model_type.removesuffix("_text")
    module = f"transformers.models.{package}.modeling_{package}"
    return (f"{module}.{matching.decoder_of(config).class_prefix}{ending}",)


def _is_set(config: Any, switch: Switch) -> bool:
    return bool(getattr(config, switch)) if isinstance(switch, str) else switch


def _linear(rows: int, columns: int, has_bias: bool, role: Role = Role.LINEAR) -> Module:
    parameters: dict[str, Shape] = {"weight": (rows, columns)}
    if has_bias:
        parameters["bias"] = (rows,)
    return Module(role, ("torch.nn.modules.linear.Linear",), parameters=parameters)


def _norm(config: Any, width: int) -> Module:
    zero_centered = matching.decoder_of(config).zero_centered_norms
    return Module(
        Role.NORM,
        _family_class(config, "RMSNorm"),
        parameters={"weight": (width,)},
        attributes={"eps" if zero_centered else "variance_epsilon": config.rms_norm_eps},
        options={"eps": config.rms_norm_eps, "zero_centered": zero_centered},
    )


def _attention(config: Any, layer: int) -> Module:
    decoder = matching.decoder_of(config)
    hidden = config.hidden_size
    head = head_size(config)
    queries = config.num_attention_heads * head
    keys = config.num_key_value_heads * head
    has_qkv_bias = _is_set(config, decoder.qkv_bias)
    children = {
        "q_proj": _linear(queries * (2 if decoder.gates_attention else 1), hidden, has_qkv_bias),
        "k_proj": _linear(keys, hidden, has_qkv_bias),
        "v_proj": _linear(keys, hidden, has_qkv_bias),
        "o_proj": _linear(hidden, queries, _is_set(config, decoder.o_proj_bias)),
    }
    if _is_set(config, decoder.has_qk_norms):
        children["q_norm"] = children["k_norm"] = _norm(config, head)
    divisor = getattr(config, decoder.score_scale_setting) if decoder.score_scale_setting else head
    attributes = {"head_dim": head, "scaling": divisor**-0.5, "is_causal": True}
    options = {
        "is_gated": decoder.gates_attention,
        "window": matching.window(config, layer),
        "rope_settings": dict(matching.rope_settings(config, layer)),
    }
    classes = _family_class(config, "Attention")
    return Module(Role.ATTENTION, classes, children, attributes=attributes, options=options)


def _delta_net(config: Any) -> Module:
    hidden, head = config.hidden_size, config.linear_value_head_dim
    heads, taps = config.linear_num_value_heads, config.linear_conv_kernel_dim
    channels = (2 * config.linear_num_key_heads + heads) * head
    is_interleaved = matching.decoder_of(config).delta_net is DeltaNet.INTERLEAVED
    rows = {"qkv": channels, "z": heads * head, "b": heads, "a": heads}
    if is_interleaved:
        rows = {"qkvz": channels + heads * head, "ba": 2 * heads}
    children = {f"in_proj_{name}": _linear(count, hidden, False) for name, count in rows.items()}
    children["conv1d"] = Module(
        Role.UNUSED, ("torch.nn.modules.conv.Conv1d",), parameters={"weight": (channels, 1, taps)}
    )
    children["norm"] = Module(
        Role.GATED_NORM,
        _family_class(config, "RMSNormGated"),
        parameters={"weight": (head,)},
        attributes={"variance_epsilon": config.rms_norm_eps},
    )
    children["out_proj"] = _linear(hidden, heads * head, False)
    return Module(
        Role.DELTA_NET,
        _family_class(config, "GatedDeltaNet"),
        children,
        parameters={"dt_bias": (heads,), "A_log": (heads,)},
        attributes={"head_v_dim": head, "activation": "silu"},
        options={"is_interleaved": is_interleaved},
    )


def _mlp(config: Any, inner: int) -> Module:
    hidden = config.hidden_size
    decoder = matching.decoder_of(config)
    has_bias = _is_set(config, decoder.mlp_bias)
    gelu_tanh = decoder.activation != "silu"
    children = {
        "gate_proj": _linear(inner, hidden, has_bias),
        "up_proj": _linear(inner, hidden, has_bias),
        "down_proj": _linear(hidden, inner, has_bias),
        "act_fn": _GELU_TANH if gelu_tanh else _SILU,
    }
    return Module(
        Role.MLP, _family_class(config, "MLP"), children, options={"gelu_tanh": gelu_tanh}
    )


def _experts(config: Any, count: int) -> Module:
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    return Module(
        Role.EXPERTS,
        _family_class(config, "Experts"),
        {"act_fn": _SILU},
        {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)},
    )


def _glm_moe(config: Any) -> Module:
    count = config.n_routed_experts
    options = {
        "top_k": config.num_experts_per_tok,
        "groups": config.n_group,
        "top_groups": config.topk_group,
        "renormalize": bool(config.norm_topk_prob),
        "scale": float(config.routed_scaling_factor),
    }
    names = "top_k", "num_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"
    router = Module(
        Role.SIGMOID_ROUTER,
        _family_class(config, "TopkRouter"),
        parameters={"weight": (count, config.hidden_size)},
        attributes=dict(zip(names, options.values(), strict=True)),
        options=options,
        fp32_buffers={"e_score_correction_bias": (count,)},
    )
    shared = _mlp(config, config.moe_intermediate_size * config.n_shared_experts)
    children = {"experts": _experts(config, count), "gate": router, "shared_experts": shared}
    return Module(Role.MOE, _family_class(config, "MoE"), children)


def _moe(config: Any) -> Module:
    block = matching.decoder_of(config).experts
    if block is ExpertBlock.GLM4:
        return _glm_moe(config)
    attributes = {"top_k": config.num_experts_per_tok}
    if block is not ExpertBlock.QWEN3_5:
        attributes["norm_topk_prob"] = config.norm_topk_prob
    renormalize = bool(attributes.get("norm_topk_prob", True))
    router = Module(
        Role.ROUTER,
        _family_class(config, "TopKRouter"),
        parameters={"weight": (config.num_experts, config.hidden_size)},
        attributes=attributes,
        options={"top_k": config.num_experts_per_tok, "renormalize": renormalize},
    )
    children = {"experts": _experts(config, config.num_experts), "gate": router}
    classes = _family_class(config, "SparseMoeBlock")
    if block is ExpertBlock.QWEN3:
        return Module(Role.MOE, classes, children)
    children["shared_expert"] = _mlp(config, config.shared_expert_intermediate_size)
    children["shared_expert_gate"] = _linear(1, config.hidden_size, False)
    return Module(Role.GATED_MOE, classes, children)


def _has_experts(config: Any, layer: int) -> bool:
    block = matching.decoder_of(config).experts
    if block is ExpertBlock.GLM4:
        return bool(layer >= config.first_k_dense_replace)
    if block is ExpertBlock.QWEN3_5:
        return True
    if block is None or not config.num_experts:
        return False
    is_dense = layer in (config.mlp_only_layers or ())
    return not is_dense and (layer + 1) % config.decoder_sparse_step == 0


def _layer(config: Any, layer: int) -> Module:
    norm = _norm(config, config.hidden_size)
    if matching.is_delta_net(config, layer):
        children = {"linear_attn": _delta_net(config)}
    else:
        children = {"self_attn": _attention(config, layer)}
    is_sparse = _has_experts(config, layer)
    children["mlp"] = _moe(config) if is_sparse else _mlp(config, config.intermediate_size)
    children["input_layernorm"] = children["post_attention_layernorm"] = norm
    if matching.decoder_of(config).has_output_norms:
        children["pre_feedforward_layernorm"] = children["post_feedforward_layernorm"] = norm
    return Module(Role.CONTAINER, _family_class(config, "DecoderLayer"), children)


def _layers(config: Any) -> Module:
    """Layers of one kind share an object, since the trainer builds this tree for every pass."""
    layer_types = getattr(config, "layer_types", None)
    if matching.decoder_of(config).delta_net:
        layer_types = matching.hybrid_layer_types(config)
    by_kind: dict[tuple[object, bool], Module] = {}
    layers = {}
    for index in range(config.num_hidden_layers):
        kind = layer_types[index] if layer_types else None, _has_experts(config, index)
        if kind not in by_kind:
            by_kind[kind] = _layer(config, index)
        layers[str(index)] = by_kind[kind]
    return Module(Role.UNUSED, ("torch.nn.modules.container.ModuleList",), layers)


def _embedding(config: Any) -> Module:
    classes = ("torch.nn.modules.sparse.Embedding",)
    options = {}
    if matching.decoder_of(config).scales_embedding:
        classes = _family_class(config, "TextScaledWordEmbedding")
        options["scale"] = config.hidden_size**0.5
    parameters = {"weight": (config.vocab_size, config.hidden_size)}
    return Module(Role.EMBEDDING, classes, {}, parameters, {"max_norm": None}, options)


def of(config: Any) -> Module:
    """The causal language model of a config that `matching.unsupported_reason` accepts."""
    vocabulary, hidden = config.vocab_size, config.hidden_size
    spec = matching.decoder_of(config)
    parts = {
        "embed_tokens": _embedding(config),
        "layers": _layers(config),
        "norm": _norm(config, hidden),
        "rotary_emb": Module(Role.UNUSED, _family_class(config, spec.rotary_class)),
    }
    classes = _family_class(config, spec.decoder_class)
    decoder = Module(Role.CONTAINER, classes, parts, attributes={"config": config})
    children = {"model": decoder, "lm_head": _linear(vocabulary, hidden, False, Role.HEAD)}
    return Module(Role.CONTAINER, _family_class(config, "ForCausalLM"), children)


def of_wrapper(config: Any) -> Module:
    """The vision-language model around one of those."""
    text = config.text_config
    causal = of(text).children
    tower = Module(Role.TOWER, _family_class(text, "VisionModel"))
    parts = {"visual": tower, "language_model": causal["model"]}
    both = Module(Role.CONTAINER, _family_class(text, "Model"), parts)
    children = {"model": both, "lm_head": causal["lm_head"]}
    return Module(Role.CONTAINER, _family_class(text, "ForConditionalGeneration"), children)


def state_dict_shapes(config: Any) -> dict[str, Shape]:
    """The names and shapes in the trainer's `state_dict()`."""
    shapes = {}
    for path, module in of(config).named_modules():
        for name, shape in {**module.parameters, **module.fp32_buffers}.items():
            shapes[f"{path}.{name}"] = shape
    return shapes
