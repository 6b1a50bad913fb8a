"""The modules that a config stands for. A server builds the same from it, and nothing else."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernel_routes.layers.attention import rotary
from kernel_routes.transformers import forwards


class Unpatched(enum.Enum):
    """A module that gets no forward of ours."""

    STOCK = enum.auto()  # Transformers' own forward runs.
    UNUSED = enum.auto()  # Nothing reads its result, or it has none.


@dataclass(frozen=True)
class Spec:
    classes: tuple[str, ...]  # By their full names, since Transformers is never imported.
    forward: Callable[..., Any] | Unpatched
    children: Mapping[str, "Spec"] = field(default_factory=dict)
    parameters: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # With their shapes.
    attributes: Mapping[str, object] = field(default_factory=dict)


_SILU = Spec(
    ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation"),
    Unpatched.UNUSED,
)


def _family_class(config: Any, ending: str) -> tuple[str]:
    family = config.model_type
    prefix = family.title().replace("_", "")
    return (f"transformers.models.{family}.modeling_{family}.{prefix}{ending}",)


def _linear(
    rows: int, columns: int, has_bias: bool, forward: Callable[..., Any] = forwards.linear
) -> Spec:
    parameters: dict[str, tuple[int, ...]] = {"weight": (rows, columns)}
    if has_bias:
        parameters["bias"] = (rows,)
    return Spec(("torch.nn.modules.linear.Linear",), forward, parameters=parameters)


def _norm(config: Any, width: int) -> Spec:
    return Spec(
        _family_class(config, "RMSNorm"),
        forwards.norm,
        parameters={"weight": (width,)},
        attributes={"variance_epsilon": config.rms_norm_eps},
    )


def _attention(config: Any) -> Spec:
    hidden, head = config.hidden_size, rotary.head_size(config)
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    is_qwen2 = config.model_type == "qwen2"
    has_qkv_bias = is_qwen2 or config.attention_bias
    children = {
        "q_proj": _linear(queries, hidden, has_qkv_bias),
        "k_proj": _linear(keys, hidden, has_qkv_bias),
        "v_proj": _linear(keys, hidden, has_qkv_bias),
        "o_proj": _linear(hidden, queries, has_qkv_bias and not is_qwen2),
    }
    if config.model_type.startswith("qwen3"):
        children["q_norm"] = children["k_norm"] = _norm(config, head)
    attributes = {"head_dim": head, "scaling": head**-0.5, "is_causal": True}
    classes = _family_class(config, "Attention")
    return Spec(classes, forwards.self_attention, children, attributes=attributes)


def _mlp(config: Any) -> Spec:
    hidden, inner = config.hidden_size, config.intermediate_size
    has_bias = config.model_type == "llama" and config.mlp_bias
    children = {
        "gate_proj": _linear(inner, hidden, has_bias),
        "up_proj": _linear(inner, hidden, has_bias),
        "down_proj": _linear(hidden, inner, has_bias),
        "act_fn": _SILU,
    }
    return Spec(_family_class(config, "MLP"), forwards.mlp, children)


def _moe(config: Any) -> Spec:
    count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
    experts = Spec(
        _family_class(config, "Experts"),
        forwards.experts,
        {"act_fn": _SILU},
        {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)},
    )
    router = Spec(
        _family_class(config, "TopKRouter"),
        forwards.router,
        parameters={"weight": (count, hidden)},
        attributes={"top_k": config.num_experts_per_tok, "norm_topk_prob": config.norm_topk_prob},
    )
    children = {"experts": experts, "gate": router}
    return Spec(_family_class(config, "SparseMoeBlock"), Unpatched.STOCK, children)


def _layer(config: Any, mlp: Spec) -> Spec:
    norm = _norm(config, config.hidden_size)
    children = {
        "self_attn": _attention(config),
        "mlp": mlp,
        "input_layernorm": norm,
        "post_attention_layernorm": norm,
    }
    return Spec(_family_class(config, "DecoderLayer"), Unpatched.STOCK, children)


def _layers(config: Any) -> Spec:
    count = config.num_hidden_layers
    layers = dict.fromkeys(map(str, range(count)), _layer(config, _mlp(config)))
    if config.model_type == "qwen3_moe" and config.num_experts:
        sparse, step = _layer(config, _moe(config)), config.decoder_sparse_step
        for number in set(range(step - 1, count, step)).difference(config.mlp_only_layers):
            layers[str(number)] = sparse
    return Spec(("torch.nn.modules.container.ModuleList",), Unpatched.UNUSED, layers)


def of(config: Any) -> Spec:
    """A causal language model, for a config that `families.unsupported_reason` accepts."""
    vocabulary, hidden = config.vocab_size, config.hidden_size
    embedding = Spec(
        ("torch.nn.modules.sparse.Embedding",),
        forwards.embedding,
        parameters={"weight": (vocabulary, hidden)},
        attributes={"max_norm": None},
    )
    parts = {
        "embed_tokens": embedding,
        "layers": _layers(config),
        "norm": _norm(config, hidden),
        "rotary_emb": Spec(_family_class(config, "RotaryEmbedding"), Unpatched.UNUSED),
    }
    decoder = Spec(
        _family_class(config, "Model"), Unpatched.STOCK, parts, attributes={"config": config}
    )
    children = {"model": decoder, "lm_head": _linear(vocabulary, hidden, False, forwards.head)}
    return Spec(_family_class(config, "ForCausalLM"), Unpatched.STOCK, children)
