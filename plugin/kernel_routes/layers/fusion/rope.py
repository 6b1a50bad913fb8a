"""Moves an attention block's q and k norms and its RoPE into the launch that writes the cache.

The engine's own kernels for them are ordinary launches, which keep the next GEMM from fetching its
weights during attention. A block of a known class gets a `forward` that leaves them out and hands
its positions to the attention backend: see vllm_rope.py and sglang_rope.py.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernel_routes import models
from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.engines.report import grouped
from kernel_routes.formats.kv_cache import KVCache
from kernel_routes.kernels.attention.rope_kv_write import spec_for
from kernel_routes.ops import library, rope_kv_write
from kernel_routes.ops.rope_kv_write import HeadNorms, Rotary

IS_FUSED = "packed-kv runs it with RoPE and the cache write"
_ATTRIBUTE = "_kernel_routes_fused_rope"
_NOT_IN_THE_MODEL = "it is a draft's, or not the `attn` of a block"
_NORMS = ("q_norm", "k_norm")
_PARTS = frozenset(("qkv_proj", *_NORMS, "rotary_emb", "attn", "o_proj"))
_NORM_CLASSES = ("RMSNorm", "TPAwareRMSNorm")
# Both engines' classes that differ only in how they fill `cos_sin_cache`.
_TABLE_CLASSES = tuple(
    f"{scaling}RotaryEmbedding"
    for scaling in ("", "Llama3", "YaRNScaling", "LinearScaling", "DynamicNTKScaling")
)


class UnfusableError(Exception):
    """Its message is the reason that the report gives."""


class Angles(NamedTuple):
    """Where a block's RoPE table is. An engine may replace the tensor, to lengthen or cast it."""

    buffers: Mapping[str, Any]  # Holds it as "cos_sin_cache".
    interleaved: bool


class FusedRope:
    """One block's norms and RoPE. It keeps no copy of a weight, so updates need no care."""

    unfused_forward: Callable[..., Any]  # The block's, for as long as a part of it has a hook.

    def __init__(self, block: Any, angles: Angles) -> None:
        self.calls = 0
        self._angles = angles
        self._norm_parameters = [block._modules[name]._parameters for name in _norms_of(block)]
        self._eps = block.q_norm.variance_epsilon if self._norm_parameters else 0.0

    def use_table(self, table: Tensor) -> None:
        """In place of the engine's. A head's two halves turn together."""
        self._angles = Angles({"cos_sin_cache": table}, interleaved=False)

    def rotary(self) -> Rotary:
        norms = None
        if self._norm_parameters:
            of_queries, of_keys = self._norm_parameters
            norms = HeadNorms(of_queries["weight"], of_keys["weight"], self._eps)
        return Rotary(self._angles.buffers["cos_sin_cache"], self._angles.interleaved, norms)

    def run(
        self,
        cache: KVCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slot_mapping: Tensor,
        positions: Tensor,
        padding_slot: int,
    ) -> None:
        """As `rope_and_write_kv_cache`, for q, k and v that are the parts of one GEMM's result."""
        self.calls += 1
        rotary = self.rotary()
        arguments = cache, q, k, v, slot_mapping, positions, rotary, padding_slot
        # These layouts imply the others', and each that is looked at costs the host a microsecond.
        operands = cache.tensors[0], q, slot_mapping, positions, rotary.table
        owner = FusedRope, rotary.interleaved, rotary.norms is None, self._eps, padding_slot
        plan = library.find_plan(owner, operands, rope_kv_write.plan, arguments, is_eager=False)
        assert plan is not None
        plan(*arguments[:-1])


def _norms_of(block: nn.Module) -> list[str]:
    return [name for name in _NORMS if name in block._modules]


def find(module: nn.Module) -> FusedRope | None:
    """Of a block, or of one of its q and k norms."""
    rope: FusedRope | None = vars(module).get(_ATTRIBUTE)
    return rope


def is_fused(module: nn.Module) -> bool:
    """Whether this is a norm whose work the fused launch has done."""
    rope = find(module)
    return rope is not None and rope.calls > 0


def output_of(linear_result: Any) -> Tensor:
    """Most of the engines' linear layers return their bias too."""
    out: Tensor = linear_result[0] if isinstance(linear_result, tuple) else linear_result
    return out


def engine_angles(block: Any) -> Angles:
    """For the engines' own blocks."""
    rope = block.rotary_emb
    if type(rope).__name__ not in _TABLE_CLASSES:
        raise UnfusableError(f"its RoPE is a {type(rope).__name__}")
    return Angles(rope._buffers, not rope.is_neox_style)


def is_listed(kind: type) -> bool:
    file = kind.__module__.rpartition(".")[2].removeprefix("modeling_")
    return f"{file}.{kind.__name__}" in models.fusable_attention()


def _hook_tables(block: nn.Module) -> list[Mapping[int, Any]]:
    """Of the parts that the fused forward skips, or gives other inputs."""
    tables: list[Mapping[int, Any]] = []
    for name in (*_NORMS, "rotary_emb", "attn"):
        if (part := block._modules.get(name)) is not None:
            tables += part._forward_hooks, part._forward_pre_hooks
    return tables


def _unless_hooked(
    block: nn.Module, rope: FusedRope, fused: Callable[..., Any]
) -> Callable[..., Any]:
    """Hooks can come after start-up, as those of SGLang's --forward-hooks always do."""
    everywhere = (
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_forward_pre_hooks,
    )
    tables = *_hook_tables(block), *everywhere

    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and any(tables):
            return rope.unfused_forward(*args, **kwargs)
        return fused(block, *args, **kwargs)

    return forward


def _check_block(block: Any, packages: tuple[str, ...]) -> None:
    kind = type(block)
    if not (is_listed(kind) and kind.__module__.startswith(packages)):
        raise UnfusableError(f"{kind.__name__} is not among the blocks whose steps are known")
    if block.forward.__module__.startswith("kernel_routes."):
        raise UnfusableError("another route runs its block")
    others = {*block._modules, *block._parameters, *block._buffers} - _PARTS
    if others:
        raise UnfusableError(f"its block has {', '.join(sorted(others))}")
    if any(_hook_tables(block)):
        raise UnfusableError("a part of its block has a forward hook")
    norms = [block._modules[name] for name in _norms_of(block)]
    for norm in norms:
        is_ordinary = type(norm).__name__ in _NORM_CLASSES and "weight" in norm._parameters
        if not is_ordinary or norm.variance_size_override is not None:
            raise UnfusableError("its q and k norms are not ordinary RMSNorms")
    if norms and (len(norms) == 1 or norms[0].variance_epsilon != norms[1].variance_epsilon):
        raise UnfusableError("its q and k norms differ")


class Engine(NamedTuple):
    packages: tuple[str, ...]  # Those whose model classes it knows.
    # A block's angles and its new `forward`. It raises UnfusableError if the block must stay.
    describe: Callable[[Any], tuple[Angles, Callable[..., Any]]]


@dataclass
class Fusions:
    """By the names of the attention layers."""

    fused: dict[str, FusedRope] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)

    def notes(self) -> Iterator[str]:
        run = sum(rope.calls > 0 for rope in self.fused.values())
        layers = len(self.fused) + len(self.declined)
        yield f"{run} of {layers} layers have run their norms, RoPE and cache write as one launch"
        for line in grouped("separate launches in", self.declined):
            yield line.strip()


def _fuse_block(block: Any, head_size: int, engine: Engine) -> FusedRope:
    _check_block(block, engine.packages)
    angles, forward = engine.describe(block)
    rope = FusedRope(block, angles)
    rotary = rope.rotary()
    try:
        rope_kv_write.check_rotary(rotary, head_size, rotary.table.device)
    except (TypeError, ValueError) as error:
        raise UnfusableError(str(error).removesuffix(".")) from error
    device = devices.index_of(rotary.table)
    if device is not None:
        launch.load_kernel(spec_for(head_size, rotary), device)
    rope.unfused_forward = block.forward
    block.forward = MethodType(_unless_hooked(block, rope, forward), block)
    setattr(block, _ATTRIBUTE, rope)
    for name in _norms_of(block):
        setattr(block._modules[name], _ATTRIBUTE, rope)
    return rope


def fuse(model: nn.Module, layers: Mapping[str, tuple[nn.Module, Any]], engine: Engine) -> Fusions:
    """`layers` has each of the engine's attention layers by name, with its `PagedLayer`."""
    blocks = {each._modules.get("attn"): each for each in model.modules()}
    fusions = Fusions()
    for name, (module, paged) in layers.items():
        if module not in blocks:
            fusions.declined[name] = _NOT_IN_THE_MODEL
            continue
        try:
            paged.rope = _fuse_block(blocks[module], paged.shape.head_size, engine)
        except UnfusableError as error:
            fusions.declined[name] = str(error)
        else:
            fusions.fused[name] = paged.rope
    return fusions
