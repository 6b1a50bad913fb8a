"""Compares the model that an engine built with the one that Transformers builds from its config.

The engines read a config in their own ways, and their loaders skip what they have no place for.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from kernel_routes.layers import naming
from kernel_routes.models.common import matching, structure
from kernel_routes.models.common.structure import EMBEDDING, HEAD, Role, Shape

Description = dict[str, object]  # Each weight's unsharded shape and each setting, by name.
_RUN_TRANSFORMERS_CODE = ("TransformersForCausalLM", "TransformersMoEForCausalLM")
_FUSED_INTO = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_z": "in_proj_qkvz",
    "in_proj_b": "in_proj_ba",
    "in_proj_a": "in_proj_ba",
}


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


def _fused_shapes(config: Any) -> dict[str, Shape]:
    """With the projections that both engines fuse."""
    shapes: dict[str, Shape] = {}
    for name, shape in structure.state_dict_shapes(config).items():
        fused = ".".join(_FUSED_INTO.get(part, part) for part in name.split("."))
        rows_so_far = shapes[fused][0] if fused in shapes else 0
        shapes[fused] = (rows_so_far + shape[0], *shape[1:])
    return shapes


def _of_layer(path: str, layer: structure.Module, config: Any) -> Description:
    found: Description = {}
    mlp = layer.children["mlp"]
    if "experts" in mlp.children:
        router = mlp.children["gate"]
        count, _ = router.parameters["weight"]
        found[f"{path}.mlp"] = Experts(
            count, router.options["top_k"], router.options["renormalize"]
        )
    else:
        found[f"{path}.mlp"] = "dense"
    if "self_attn" not in layer.children:
        return found
    attention = layer.children["self_attn"].attributes
    window = layer.children["self_attn"].options["window"]
    found[f"{path}.self_attn"] = Attention(attention["scaling"], attention["is_causal"], window)
    heads = config.num_attention_heads, config.num_key_value_heads, attention["head_dim"]
    found[f"the heads, KV heads and head size of {path}"] = heads
    return found


def _of_config(config: Any) -> Description:
    modules = dict(structure.of(config).named_modules())
    found: Description = {}
    for index, layer in modules["model.layers"].children.items():
        found |= _of_layer(f"model.layers.{index}", layer, config)
    for path, module in modules.items():
        if module.role is Role.NORM:
            found[f"the epsilon of {path}"] = module.options["eps"]
        elif module.role is Role.GATED_NORM:
            found[f"the epsilon of {path}"] = module.attributes["variance_epsilon"]
    found["the head"] = "tied" if config.tie_word_embeddings else "untied"
    found["the logits processor"] = Logits(config.vocab_size)
    return found | _fused_shapes(config)


def _unsharded_shape(module: Any, name: str, shape: Shape, ranks: int) -> Shape:
    if name in ("A_log", "dt_bias") or len(shape) == 3:  # A gated delta net's, cut by head.
        return shape[0] * ranks, *shape[1:]
    if hasattr(module, "org_vocab_size"):
        return module.org_vocab_size, *shape[1:]
    if hasattr(module, "total_num_kv_heads"):  # Its output_size counts replicated KV heads.
        rows = (module.total_num_heads + 2 * module.total_num_kv_heads) * module.head_size
    elif hasattr(module, "output_size"):
        rows = module.output_size
    else:
        return shape
    return (rows, module.input_size) if name == "weight" else (rows,)


def _built_shapes(
    model: nn.Module, experts: dict[str, Experts], ranks: int
) -> Iterator[tuple[str, Shape]]:
    seen = set()
    for path, module in naming.named_modules(model):
        mlp = path.partition(".experts")[0]
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in seen and path != "lm_head":  # Experts hold their gate's too.
                continue
            seen.add(id(parameter))
            shape = tuple(parameter.shape)
            if mlp in experts and name in ("w13_weight", "w2_weight"):
                fused = "gate_up_proj" if name == "w13_weight" else "down_proj"
                yield f"{mlp}.experts.{fused}", (experts[mlp].number, *shape[1:])
            else:
                yield f"{path}.{name}", _unsharded_shape(module, name, shape, ranks)


def _of_engine(model: Any, readers: Readers, ranks: int) -> Description:
    found: Description = {}
    experts = {}
    for path, module in naming.named_modules(model):
        parent, _, name = path.rpartition(".")
        if name == "mlp" and hasattr(module, "experts"):
            found[path] = experts[path] = readers.experts(module)
        elif name == "mlp":
            found[path] = "dense"
        elif name == "self_attn":
            found[path] = readers.attention(module)
            qkv = module.qkv_proj
            parts = 2 if getattr(module, "attn_output_gate", False) else 1
            heads = qkv.total_num_heads // parts, qkv.total_num_kv_heads, qkv.head_size
            found[f"the heads, KV heads and head size of {parent}"] = heads
        elif hasattr(module, "variance_epsilon"):
            found[f"the epsilon of {path}"] = module.variance_epsilon
        elif hasattr(module, "eps"):  # SGLang's norm for Gemma 3.
            found[f"the epsilon of {path}"] = module.eps
    is_tied = model.get_parameter(HEAD) is model.get_parameter(EMBEDDING)
    found["the head"] = "tied" if is_tied else "untied"
    found["the logits processor"] = readers.logits(model.logits_processor)
    return found | dict(_built_shapes(model, experts, ranks))


def _without_idle_windows(description: Description, max_length: int) -> Description:
    """An engine may drop a window that no sequence can fill. Such a window changes no bit."""
    found = dict(description)
    for name, value in description.items():
        if isinstance(value, Attention) and value.window and value.window >= max_length:
            found[name] = value._replace(window=None)
    return found


def unsupported_reason(
    config: Any, model: nn.Module, readers: Readers, max_length: int, ranks: int = 1
) -> str | None:
    """The first difference between the two models. Ranks must hold whole experts."""
    kind = f"{matching.decoder_of(config).class_prefix}ForCausalLM"
    built_kind = type(model).__name__
    wrapper_kind = kind.replace("CausalLM", "ConditionalGeneration")
    if built_kind not in (kind, wrapper_kind, *_RUN_TRANSFORMERS_CODE):
        return f"the engine built a {built_kind}, and Transformers builds a {kind}"
    expected = _without_idle_windows(_of_config(config), max_length)
    built = _without_idle_windows(_of_engine(model, readers, ranks), max_length)
    for name in expected | built:
        if name not in built:
            return f"{name} is in Transformers' model only"
        if name not in expected:
            return f"{name} is in the engine's model only"
        if built[name] != expected[name]:
            return f"{name} is {built[name]} in the engine, and {expected[name]} in Transformers"
    return None
