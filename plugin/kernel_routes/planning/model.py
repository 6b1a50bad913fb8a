"""What a route's plan.py is given, and what it answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernel_routes import models
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.packed import PackedWeight, layout_of
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels.formats import pack, unpack
from kernel_routes.models.common.spec import Family
from kernel_routes.planning.caches import LayerCache
from kernel_routes.planning.config import Config
from kernel_routes.planning.layers import Kind, Layer
from kernel_routes.tiles import Gpu

_LANES_PER_ESCAPE = 200  # In trained weights.


@dataclass
class Estimate:
    # Layer -> the bytes that the route reads it from, if it reads all of it.
    served: dict[str, int] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)  # Layer -> reason.
    extra_bytes: int = 0  # As in the report.
    scratch_bytes: int = 0  # Of large batches, which the KV cache does not get.
    cache_token_bytes: dict[str, int] = field(default_factory=dict)  # By layer, where it changes.
    cache_overhead_bytes: int = 0  # What the cache's format needs beside the cache.
    notes: list[str] = field(default_factory=list)


@dataclass
class PlannedModel:
    config: Config
    text_config: Any  # Transformers' config of the language model.
    layers: Sequence[Layer]
    caches: Sequence[LayerCache]
    dtype: torch.dtype
    ranks: int
    gpu: Gpu | None  # None is the CPU.
    is_invariant: bool
    room_for_copies: float  # What is left of KERNEL_ROUTES_MAX_EXTRA_MEMORY.
    engine: str
    # What the routes that came earlier have made of a linear layer's weight.
    stored: dict[str, StoredWeight] = field(default_factory=dict)
    packed_experts: dict[str, int] = field(default_factory=dict)  # Layer -> bytes.
    fused_norms: set[str] = field(default_factory=set)  # Those that run in the cache write.
    has_shared_experts_on_main_stream: bool = False

    @property
    def family(self) -> Family:
        return models.find(self.text_config.model_type)

    @property
    def expert_parallel_flag(self) -> str:
        return "--enable-expert-parallel" if self.engine == "vllm" else f"--ep-size {self.ranks}"

    def of_kind(self, *kinds: Kind) -> Iterator[Layer]:
        return (layer for layer in self.layers if layer.kind in kinds)

    def plain(self, shape: tuple[int, ...]) -> Tensor:
        """A tensor with no storage. While kernels are listed, it counts as being on the GPU."""
        return torch.empty(shape, dtype=self.dtype, device="meta")

    def packed(self, shape: tuple[int, ...], *, keep_original: bool = False) -> PackedWeight:
        layout = layout_of(*shape)
        nbytes = layout.nbytes(layout.tiles * LANES // _LANES_PER_ESCAPE)
        data = torch.empty(nbytes, dtype=torch.uint8, device="meta")
        return PackedWeight(data, shape, self.plain(shape) if keep_original else None, self.dtype)

    def packing_kernels(self) -> list[KernelSpec]:
        """The kernels that loading and updating any packed weight take."""
        passes = [pack.kernel_spec(which, aligned=True) for which in pack.PASSES]
        return [*passes, unpack.kernel_spec(PackedWeight, self.dtype)]
