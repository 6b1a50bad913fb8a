"""The model that Transformers builds from a config, held against the one that an engine built.

The engines read a config in their own ways, and their loaders skip what they have no place for.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from kernel_routes.layers.attention import rotary

Shape = tuple[int, ...]
Description = dict[str, object]  # Each weight's unsharded shape and each setting, by name.
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_RUN_TRANSFORMERS_CODE = ("TransformersForCausalLM", "TransformersMoEForCausalLM")
_FUSED_INTO = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_FUSED_INTO |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")


class Attention(NamedTuple):
    scale: float
    is_causal: bool = True
    window: int | None = None
    soft_cap: float | None = None


class Experts(NamedTuple):
    number: int
    top_k: int
    renormalize: bool


class Logits(NamedTuple):
    vocab_size: int
    scale: float = 1.0
    soft_cap: float | None = None


class Readers(NamedTuple):
    """How to read the settings that each engine keeps under names of its own."""

    attention: Callable[[Any], Attention]  # Of an attention block.
    experts: Callable[[Any], Experts]  # Of a sparse MLP.
    logits: Callable[[Any], Logits]  # Of the logits processor.


def _is_sparse(config: Any, index: int) -> bool:
    if config.model_type != "qwen3_moe" or index in (config.mlp_only_layers or ()):
        return False
    return bool(config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0)


def _linear(name: str, rows: int, columns: int, has_bias: bool) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (rows, columns)
    if has_bias:
        yield f"{name}.bias", (rows,)


def _attention_shapes(config: Any) -> Iterator[tuple[str, Shape]]:
    hidden, head = config.hidden_size, rotary.head_size(config)
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    is_qwen2 = config.model_type == "qwen2"
    for name, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
        yield from _linear(name, rows, hidden, is_qwen2 or config.attention_bias)
    yield from _linear("o_proj", hidden, queries, not is_qwen2 and config.attention_bias)
    if config.model_type.startswith("qwen3"):
        yield "q_norm.weight", (head,)
        yield "k_norm.weight", (head,)


def _mlp_shapes(config: Any, index: int) -> Iterator[tuple[str, Shape]]:
    hidden = config.hidden_size
    if _is_sparse(config, index):
        experts, inner = config.num_experts, config.moe_intermediate_size
        yield "gate.weight", (experts, hidden)
        yield "experts.gate_up_proj", (experts, 2 * inner, hidden)
        yield "experts.down_proj", (experts, hidden, inner)
        return
    inner, has_bias = config.intermediate_size, config.model_type == "llama" and config.mlp_bias
    yield from _linear("gate_proj", inner, hidden, has_bias)
    yield from _linear("up_proj", inner, hidden, has_bias)
    yield from _linear("down_proj", hidden, inner, has_bias)


def state_dict_shapes(config: Any) -> dict[str, Shape]:
    """Those of the trainer's `state_dict()`. The engines patch Transformers, so none is built."""
    table, row = (config.vocab_size, config.hidden_size), (config.hidden_size,)
    shapes: dict[str, Shape] = {EMBEDDING: table}
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        shapes |= {f"{layer}.self_attn.{name}": shape for name, shape in _attention_shapes(config)}
        shapes |= {f"{layer}.mlp.{name}": shape for name, shape in _mlp_shapes(config, index)}
        shapes[f"{layer}.input_layernorm.weight"] = row
        shapes[f"{layer}.post_attention_layernorm.weight"] = row
    return shapes | {"model.norm.weight": row, HEAD: table}


def _fused_shapes(config: Any) -> dict[str, Shape]:
    """With the projections that both engines fuse."""
    shapes: dict[str, Shape] = {}
    for name, shape in state_dict_shapes(config).items():
        fused = ".".join(_FUSED_INTO.get(part, part) for part in name.split("."))
        rows_so_far = shapes[fused][0] if fused in shapes else 0
        shapes[fused] = (rows_so_far + shape[0], *shape[1:])
    return shapes


def _of_config(config: Any) -> Description:
    shapes, head = _fused_shapes(config), rotary.head_size(config)
    found: Description = {}
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        found[f"{layer}.mlp"] = "dense"
        if _is_sparse(config, index):
            top_k, renormalize = config.num_experts_per_tok, bool(config.norm_topk_prob)
            found[f"{layer}.mlp"] = Experts(config.num_experts, top_k, renormalize)
        found[f"{layer}.self_attn"] = Attention(head**-0.5)
        heads = config.num_attention_heads, config.num_key_value_heads, head
        found[f"the heads, KV heads and head size of {layer}"] = heads
    for name in shapes:
        if name.endswith("norm.weight"):
            found[f"the epsilon of {name.removesuffix('.weight')}"] = config.rms_norm_eps
    found["the head"] = "tied" if config.tie_word_embeddings else "untied"
    found["the logits processor"] = Logits(config.vocab_size)
    return found | shapes


def _unsharded_shape(module: Any, name: str, shape: Shape) -> Shape:
    if hasattr(module, "org_vocab_size"):
        return module.org_vocab_size, *shape[1:]
    if hasattr(module, "total_num_kv_heads"):  # Its output_size counts replicated KV heads.
        rows = (module.total_num_heads + 2 * module.total_num_kv_heads) * module.head_size
    elif hasattr(module, "output_size"):
        rows = module.output_size
    else:
        return shape
    return (rows, module.input_size) if name == "weight" else (rows,)


def _built_shapes(model: nn.Module, experts: dict[str, Experts]) -> Iterator[tuple[str, Shape]]:
    seen = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if module in seen and path != "lm_head":  # vLLM's experts hold their gate too.
            continue
        seen.add(module)
        mlp = path.partition(".experts")[0]
        for name, parameter in module.named_parameters(recurse=False):
            shape = tuple(parameter.shape)
            if mlp in experts and name in ("w13_weight", "w2_weight"):
                fused = "gate_up_proj" if name == "w13_weight" else "down_proj"
                yield f"{mlp}.experts.{fused}", (experts[mlp].number, *shape[1:])
            else:
                yield f"{path}.{name}", _unsharded_shape(module, name, shape)


def _of_engine(model: Any, readers: Readers) -> Description:
    found: Description = {}
    experts = {}
    for path, module in model.named_modules():
        parent, _, name = path.rpartition(".")
        if name == "mlp" and hasattr(module, "experts"):
            found[path] = experts[path] = readers.experts(module)
        elif name == "mlp":
            found[path] = "dense"
        elif name == "self_attn":
            found[path], qkv = readers.attention(module), module.qkv_proj
            heads = qkv.total_num_heads, qkv.total_num_kv_heads, qkv.head_size
            found[f"the heads, KV heads and head size of {parent}"] = heads
        elif hasattr(module, "variance_epsilon"):
            found[f"the epsilon of {path}"] = module.variance_epsilon
    is_tied = model.get_parameter(HEAD) is model.get_parameter(EMBEDDING)
    found["the head"] = "tied" if is_tied else "untied"
    found["the logits processor"] = readers.logits(model.logits_processor)
    return found | dict(_built_shapes(model, experts))


def unsupported_reason(config: Any, model: nn.Module, readers: Readers) -> str | None:
    """The first difference between the two models. Ranks must hold whole experts."""
    kind = _CLASSES[config.model_type]
    if (built_kind := type(model).__name__) not in (kind, *_RUN_TRANSFORMERS_CODE):
        return f"the engine built a {built_kind}, and Transformers builds a {kind}"
    expected, built = _of_config(config), _of_engine(model, readers)
    for name in expected | built:
        if name not in built:
            return f"{name} is in Transformers' model only"
        if name not in expected:
            return f"{name} is in the engine's model only"
        if built[name] != expected[name]:
            return f"{name} is {built[name]} in the engine, and {expected[name]} in Transformers"
    return None
