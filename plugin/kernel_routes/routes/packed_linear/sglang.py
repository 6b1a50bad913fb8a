"""packed-linear in SGLang."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import Tensor

from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.linear import layer
from kernel_routes.layers.linear import sglang as linear
from kernel_routes.routes.packed_linear import model

_EMBEDDING_METHOD = "sglang.srt.layers.quantization.unquant:UnquantizedEmbeddingMethod"
HOOKS = (
    *linear.HOOKS,
    Hook(f"{linear.LINEAR_METHOD}.create_weights", model.create_weights, ("layer",)),
    Hook(f"{_EMBEDDING_METHOD}.create_weights", model.create_weights, ("layer",)),
    Hook(f"{_EMBEDDING_METHOD}.embedding", layer.embedding, ("layer", "input_")),
)


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return model.benchmarks(linear.find_layers(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, linear.find_layers(loaded))


def preallocate(loaded: LoadedModel) -> None:
    model.preallocate(loaded, linear.find_layers(loaded))


def _scaled_lookup(table: Any, input_ids: Tensor) -> Tensor:
    out: Tensor = layer.routed(table).look_up(input_ids) * table.embed_scale
    return out


def attach(route: str, loaded: LoadedModel) -> model.PackedLinear:
    running = model.PackedLinear(loaded, linear.find_layers(loaded))
    for table in running.tables:
        table._use_triton_embedding = lambda ids: False
        if type(table).__name__ == linear.SCALED_EMBEDDING:  # It has no method to hook.
            table.forward = MethodType(_scaled_lookup, table)
    return running
