"""packed-experts in SGLang."""

from collections.abc import Iterator

from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.moe.sglang import APPLY, METHOD, find_layers
from kernel_routes.routes.packed_experts import model

HOOKS = (Hook(f"{METHOD}.create_weights", model.create_weights, ("layer",)), APPLY)


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return model.benchmarks("sglang", loaded, find_layers(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, find_layers(loaded))


def preallocate(loaded: LoadedModel) -> None:
    model.preallocate(loaded, find_layers(loaded))


def attach(route: str, loaded: LoadedModel) -> model.PackedExperts:
    return model.PackedExperts(loaded, find_layers(loaded))
