"""One rank's layers: a Transformers model's, fused, sharded and quantized as an engine does it."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from kernel_routes import models
from kernel_routes.errors import CheckpointError, ConfigError
from kernel_routes.planning import quantization
from kernel_routes.planning.caches import CacheFinder
from kernel_routes.planning.config import Config
from kernel_routes.planning.layers import Kind, Layer
from kernel_routes.planning.meta_model import MetaModel
from kernel_routes.planning.quantization import UNQUANTIZED
from kernel_routes.tiles import ceil_div

# Linear layers of one module -> the one layer that an engine makes of them.
_FUSED = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("q_proj", "k_proj", "k_proj"): "qkv_proj",  # The keys are the values too.
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj",
    ("q_a_proj", "kv_proj"): "fused_wqa_wkv",
    ("kv_proj", "gate_proj"): "fused_wkv_wgate",
    ("o_a_proj",): "wo_a",
}
# Tensor parallelism splits these layers' outputs, and those layers' inputs. Others are replicated.
_COLUMN_PARALLEL = re.compile(
    r"(q|k|v|b|g|q_b|kv_b|f_b|g_b|o_a|qkv|gate|up|gate_up)_proj|in_proj.*|w[13]|fc1|fc_in|c_fc"
    r"|c_attn|query_key_value|Wqkv|dense_h_to_4h|input_linear|per_layer_model_projection"
)
_ROW_PARALLEL = re.compile(
    r"(o|o_b|out|down|c)_proj|w2|fc2|fc_out|dense|dense_4h_to_h|output_linear"
)
_REPLICATED_BLOCKS = frozenset({"indexer", "compressor"})
_ROUTERS = frozenset({"gate", "router", "shared_expert_gate"})
_NEVER_QUANTIZED = ("weights_proj", "indexer.wk", "fused_wkv_wgate")
# What checkpoints call the language model, a MoE block, and the first weight of its experts.
_PREFIXES = ("model", "model.language_model", "language_model.model", "backbone", "transformer")
_MOE_BLOCKS = (".mlp.", ".block_sparse_moe.")
_EXPERT_WEIGHTS = ("", ".gate_up_proj", ".0.up_proj", ".0.w1")
_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_ACTIVATION = ("hidden_activation", "mlp_hidden_act", "hidden_act")
_VOCABULARY_STEP = 64
_V3_LATENT = (2112, 7168)  # vLLM has a kernel of its own for this shape.


def _matrix(module: nn.Module) -> tuple[int, int] | None:
    """A linear layer's outputs and inputs. GPT-2's Conv1D is one, transposed."""
    if isinstance(module, nn.Linear):
        return module.weight.shape[0], module.weight.shape[1]
    if type(module).__name__ == "Conv1D":
        inputs, outputs = module.get_parameter("weight").shape
        return outputs, inputs
    return None


def _checkpoint_names(name: str, endings: tuple[str, ...] = ("",)) -> list[str]:
    """Transformers renames weights as it loads them, and a quantization lists the old names."""
    inside = name.removeprefix("model")
    blocks = {inside.replace(_MOE_BLOCKS[0], block) for block in _MOE_BLOCKS}
    return ["".join(parts) for parts in itertools.product(_PREFIXES, blocks, endings)]


class Builder:
    def __init__(
        self,
        config: Config,
        model: MetaModel,
        ranks: int,
        engine: str,
        *,
        is_expert_parallel: bool,
        has_whole_mlps: bool,
    ) -> None:
        self._config = config
        self._model = model
        self._ranks = ranks
        self._engine = engine
        self._is_expert_parallel = is_expert_parallel
        self._has_whole_mlps = has_whole_mlps
        self._settings = model.text_config
        self._family = models.find(self._settings.model_type)
        self._counted: set[nn.Parameter] = set()
        self.caches = CacheFinder(self._settings, ranks)  # `layers` fills it.

    def _setting(self, *names: str) -> Any:
        """The first of these settings that is given. `getattr` refuses what layers override."""
        aliases = self._settings.attribute_map
        for name in names:
            if value := vars(self._settings).get(aliases.get(name, name)):
                return value
        return None

    def _share(self, count: int, what: str) -> int:
        if count % self._ranks:
            raise ConfigError(f"--tp {self._ranks} does not divide the {what} of {count}.")
        return count // self._ranks

    def _linear_bits(self, name: str) -> float:
        if (found := self._config.quantization) is None:
            return UNQUANTIZED
        return found.bits_of(_checkpoint_names(name), found.linear_bits)

    def _expert_bits(self, name: str) -> float:
        if (found := self._config.quantization) is None:
            return UNQUANTIZED
        default = found.expert_bits
        if found.method == "fp8" and self._family.expert_format:
            named = self._setting("expert_dtype") or self._family.expert_format
            if named == self._family.expert_format:
                default = quantization.format_bits(named)
        return found.bits_of(_checkpoint_names(name, _EXPERT_WEIGHTS), default)

    def _shard(self, name: str, shape: tuple[int, int], block: nn.Module) -> Layer:
        rows, columns = shape
        shards = 1
        *path, leaf = name.split(".")
        head_size = getattr(block, "head_dim", None)
        if _REPLICATED_BLOCKS.intersection(path) or (self._has_whole_mlps and path[-1] == "mlp"):
            pass
        elif leaf in ("k_proj", "v_proj") and head_size:
            rows = max(rows // self._ranks, min(rows, head_size))  # Ranks may share a head.
        elif _COLUMN_PARALLEL.fullmatch(leaf):
            rows = self._share(rows, f"{leaf} width")
        elif _ROW_PARALLEL.fullmatch(leaf):
            columns = self._share(columns, f"{leaf} width")
            shards = self._ranks
        return Layer(name, Kind.LINEAR, ((rows, columns),), shards, bits=self._linear_bits(name))

    def _fuse(self, prefix: str, linear: dict[str, Layer]) -> Iterator[Layer]:
        left = dict(linear)
        for parts, leaf in _FUSED.items():
            if not left.keys() >= set(parts):
                continue
            rows = sum(left[part].shapes[0][0] for part in parts)
            first = left[parts[0]]
            left = {name: layer for name, layer in left.items() if name not in parts}
            if leaf == "fused_qkv_a_proj" and self._engine == "sglang":
                leaf += "_with_mqa"
            yield replace(first, name=f"{prefix}.{leaf}", shapes=((rows, first.shapes[0][1]),))
        yield from left.values()

    def _linear_layers(self, prefix: str, block: nn.Module) -> Iterator[Layer]:
        """The block's own linear layers, and the activation between them."""
        linear = {}
        for leaf, child in block.named_children():
            shape = _matrix(child)
            if shape and leaf not in _ROUTERS and child is not self._model.head:
                linear[leaf] = self._shard(f"{prefix}.{leaf}", shape, block)
        self.caches.add(prefix, block, {leaf: each.shapes[0] for leaf, each in linear.items()})
        for layer in self._fuse(prefix, linear):
            if layer.name.endswith(_NEVER_QUANTIZED):
                layer = replace(layer, bits=UNQUANTIZED)
            if layer.name.endswith("fused_qkv_a_proj") and _V3_LATENT in layer.shapes:
                layer = replace(layer, kind=Kind.OTHER)
            yield layer
            is_gated = layer.name.endswith("gate_up_proj")
            if is_gated and self._engine not in self._family.bare_activation:
                activation = str(self._setting(*_ACTIVATION) or "silu")
                yield Layer(f"{prefix}.act_fn", Kind.ACTIVATION, (), activation=activation)

    def _router(self, name: str, shape: tuple[int, ...]) -> Layer:
        if self._family.fp32_router:
            return Layer(name, Kind.OTHER, (shape,), bits=32)
        is_bare = self._engine in self._family.bare_router
        return Layer(name, Kind.OTHER if is_bare else Kind.ROUTER, (shape,))

    def _experts(self, name: str, module: nn.Module, block: nn.Module) -> Layer:
        weights = {leaf: each for leaf, each in module.named_parameters() if each.ndim == 3}
        holders: tuple[Any, ...] = (block, *block.children())
        top_k = next((each.top_k for each in holders if hasattr(each, "top_k")), None)
        top_k = top_k or self._setting(*_TOP_K)
        if "down_proj" not in weights or not isinstance(top_k, int):
            raise CheckpointError(
                f"The experts of a {self._settings.model_type!r} model have a layout that is not "
                "known, so only a server's report can tell."
            )
        experts, hidden, inner = weights.pop("down_proj").shape
        up = next(iter(weights.values()))
        if up.shape[2] != hidden:  # Both are stored transposed.
            hidden, inner = inner, hidden
        projections = sum(each.numel() for each in weights.values()) // (experts * hidden * inner)
        held = experts
        shards = 1
        if self._is_expert_parallel:
            held = self._share(experts, "number of experts")
        else:
            inner = self._share(inner, "experts' inner width")
            shards = self._ranks
        shapes = (held, projections * inner, hidden), (held, hidden, inner)
        activation = str(self._family.expert_activation or self._setting(*_ACTIVATION) or "silu")
        return Layer(
            name,
            Kind.EXPERTS,
            shapes,
            shards,
            top_k=min(top_k, experts),
            all_experts=experts,
            activation=activation,
            bits=self._expert_bits(name),
        )

    def _table(self, name: str, kind: Kind, rows: int, columns: int) -> Layer:
        padded = _VOCABULARY_STEP * ceil_div(rows, _VOCABULARY_STEP)
        return Layer(name, kind, ((ceil_div(padded, self._ranks), columns),))

    def _own_weights(self, name: str, module: nn.Module) -> Iterator[Layer]:
        """The weights that a module holds itself, if it is a router or no linear layer."""
        own = dict(module.named_parameters(recurse=False))
        matrices = tuple(tuple(each.shape) for each in own.values() if each.ndim > 1)
        class_name = type(module).__name__
        if isinstance(module, nn.Embedding):
            if module.weight is not self._model.head.weight:
                yield self._table(name, Kind.TABLE, *module.weight.shape)
        elif "RMSNorm" in class_name and "Gated" not in class_name and "weight" in own:
            is_own = self._family.own_qk_norms and name.endswith(("q_norm", "k_norm"))
            yield Layer(name, Kind.OTHER if is_own else Kind.NORM, (tuple(own["weight"].shape),))
        elif len(matrices) == 1 and name.rpartition(".")[2] in _ROUTERS:
            yield self._router(name, matrices[0])
        elif matrices and not _matrix(module):
            yield Layer(name, Kind.OTHER, matrices)

    def _walk(self, name: str, module: nn.Module) -> Iterator[Layer]:
        if self._counted.issuperset(module.parameters()):  # Zamba's layers share one block.
            return
        yield from self._own_weights(name, module)
        yield from self._linear_layers(name, module)
        for leaf, child in module.named_children():
            if leaf == "experts" or type(child).__name__.endswith("Experts"):
                yield self._experts(f"{name}.{leaf}", child, module)
            else:
                yield from self._walk(f"{name}.{leaf}", child)
        self._counted.update(module.parameters(recurse=False))

    def _head(self) -> Layer:
        weight = self._model.head.get_parameter("weight")
        tables = (each for each in self._model.decoder.modules() if isinstance(each, nn.Embedding))
        is_tied = any(table.weight is weight for table in tables)
        head = replace(self._table("lm_head", Kind.HEAD, *weight.shape), is_tied=is_tied)
        if is_tied and self._engine in self._family.unsharded_tied_head:
            return replace(head, shapes=(tuple(weight.shape),))
        if not is_tied and (found := self._config.quantization):
            names = ["lm_head", "language_model.lm_head"]
            return replace(head, bits=found.bits_of(names, UNQUANTIZED))
        return head

    def layers(self) -> Iterator[Layer]:
        """Biases and the smallest vectors are left out. Transformers builds no MTP layer."""
        model = self._model
        self._share(self._setting("num_attention_heads") or 0, "num_attention_heads")
        yield from self._walk("model", model.decoder)
        yield self._head()
        inside = {*model.decoder.parameters(), *model.head.parameters()}
        outside = sum(each.numel() for each in model.whole.parameters() if each not in inside)
        if outside:
            yield Layer("encoders", Kind.ENCODER, ((outside,),))
