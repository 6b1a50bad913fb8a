"""packed-linear in vLLM."""

from collections.abc import Iterator

from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.linear import layer
from kernel_routes.layers.linear import vllm as linear
from kernel_routes.routes.packed_linear import model

HOOKS = (
    *linear.HOOKS,
    *(
        Hook(f"{method}.create_weights", model.create_weights, ("layer",))
        for method in linear.METHODS
    ),
    Hook(f"{linear.METHODS[1]}.embedding", layer.embedding, ("layer", "input_")),
)


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return model.benchmarks(linear.find_layers(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, linear.find_layers(loaded))


def preallocate(loaded: LoadedModel) -> None:
    model.preallocate(loaded, linear.find_layers(loaded))


def attach(route: str, loaded: LoadedModel) -> model.PackedLinear:
    running = model.PackedLinear(loaded, linear.find_layers(loaded))
    for table in running.tables:
        table.use_fused_embedding = False
    return running
