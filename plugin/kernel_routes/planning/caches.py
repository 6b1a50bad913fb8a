"""What one rank keeps for each request, by layer: keys and values, or what stands for them."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

_FUSED_QKV = frozenset({"qkv_proj", "c_attn", "query_key_value", "Wqkv"})
_OUTPUTS = frozenset({"o_proj", "out_proj", "c_proj", "dense"})
_VALUE_BYTES = 2
_STATE_VALUE_BYTES = 4
# The attributes whose product is a recurrent state's size: Qwen's gated delta net, Mamba 2, Mamba
# and Kimi's delta attention.
_STATE_SIZES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "head_dim", "ssm_state_size"),
    ("intermediate_size", "ssm_state_size"),
    ("num_heads", "head_dim", "head_dim"),
)


class CacheKind(enum.Enum):
    KEYS_AND_VALUES = enum.auto()
    LATENTS = enum.auto()  # MLA's.
    INDEXER_KEYS = enum.auto()
    STATE = enum.auto()  # Of a recurrent layer or a convolution.


@dataclass(frozen=True)
class LayerCache:
    name: str
    kind: CacheKind
    token_bytes: int = 0
    state_bytes: int = 0  # For each request.
    window: int | None = None  # It keeps only so many tokens.
    selected: int | None = None  # An indexer picks so many tokens to read.
    is_borrowed: bool = False  # It reads an earlier layer's, and keeps nothing.
    # Only keys and values have the rest.
    query_heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    value_head_size: int = 0
    has_sinks: bool = False

    def held_bytes(self, context: int) -> int:
        """For one request of `context` tokens."""
        if self.is_borrowed:
            return 0
        return self.state_bytes + self.token_bytes * min(context, self.window or context)

    def moved_bytes(self, context: int) -> int:
        """For that request's next token. A state is read and written."""
        tokens = min(context, self.window or context, self.selected or context)
        return 2 * self.state_bytes + self.token_bytes * tokens


def _window(block: nn.Module, config: Any) -> int | None:
    settings = vars(config)  # `getattr` refuses a setting that layers override.
    layer_types = settings.get("layer_types")
    index = getattr(block, "layer_idx", None)
    if layer_types and index is not None:
        by_type = {
            "sliding_attention": "sliding_window",
            "chunked_attention": "attention_chunk_size",
        }
        return settings.get(by_type.get(layer_types[index], "")) or None
    if not settings.get("use_sliding_window", True):
        return None
    return settings.get("sliding_window") or None


def _state_bytes(block: nn.Module, convolutions: list[nn.Module]) -> int:
    inputs = sum(each.get_parameter("weight").numel() for each in convolutions)
    values = 0
    for names in _STATE_SIZES:
        if all(hasattr(block, name) for name in names):
            values = math.prod(getattr(block, name) for name in names)
            break
    return _VALUE_BYTES * inputs + _STATE_VALUE_BYTES * values


class CacheFinder:
    """Give it a model's blocks in order."""

    def __init__(self, config: Any, ranks: int) -> None:
        self._config = config
        self._ranks = ranks
        self.found: list[LayerCache] = []

    def add(self, name: str, block: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` are those of the block's own linear layers, on one rank."""
        rows = {leaf: shape[0] for leaf, shape in shapes.items()}
        convolutions = [child for leaf, child in block.named_children() if "conv1d" in leaf]
        if convolutions:
            state_bytes = _state_bytes(block, convolutions) // self._ranks
            self.found.append(LayerCache(name, CacheKind.STATE, state_bytes=state_bytes))
        elif "kv_a_proj_with_mqa" in rows:
            token_bytes = _VALUE_BYTES * rows["kv_a_proj_with_mqa"]
            selected = vars(self._config).get("index_topk")
            self.found.append(LayerCache(name, CacheKind.LATENTS, token_bytes, selected=selected))
        elif getattr(block, "is_kv_shared_layer", False):
            window = _window(block, self._config)
            source = next(each for each in reversed(self.found) if each.window == window)
            self.found.append(replace(source, name=name, is_borrowed=True))
        elif "k_proj" in rows:
            keys = rows["k_proj"]
            self._add_attention(name, block, keys, rows.get("v_proj", keys))
        elif "wk" in rows:  # They are in FP8.
            self.found.append(LayerCache(name, CacheKind.INDEXER_KEYS, rows["wk"]))
        elif (fused := _FUSED_QKV & rows.keys()) and (output := _OUTPUTS & rows.keys()):
            queries = shapes[min(output)][1]
            keys = (rows[min(fused)] - queries) // 2
            self._add_attention(name, block, keys, keys)

    def _add_attention(self, name: str, block: nn.Module, keys: int, values: int) -> None:
        """From the widths of one rank's keys and values."""
        config = self._config
        all_heads = config.num_attention_heads
        head_size = getattr(block, "head_dim", None) or config.hidden_size // all_heads
        kv_heads = max(1, keys // head_size)
        cache = LayerCache(
            name,
            CacheKind.KEYS_AND_VALUES,
            token_bytes=_VALUE_BYTES * (keys + values),
            window=_window(block, config),
            query_heads=all_heads // self._ranks,
            kv_heads=kv_heads,
            head_size=head_size,
            value_head_size=values // kv_heads,
            has_sinks=getattr(block, "sinks", None) is not None,
        )
        self.found.append(cache)
