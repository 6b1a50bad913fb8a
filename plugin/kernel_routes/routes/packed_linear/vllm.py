"""packed-linear in vLLM."""

from collections.abc import Iterator

from kernel_routes.calibration.contests import Contest
from kernel_routes.calibration.self_check import Trial
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.linear import layer
from kernel_routes.routes.linear import vllm as linear
from kernel_routes.routes.packed_linear import model

HOOKS = (
    *linear.HOOKS,
    *(
        Hook(f"{method}.create_weights", model.create_weights, ("layer",))
        for method in linear.METHODS
    ),
    Hook(f"{linear.METHODS[1]}.embedding", layer.embedding, ("layer", "input_")),
)


def contests(route: str, loaded: LoadedModel) -> Iterator[Contest]:
    return model.contests(linear.find_layers(loaded))


def trials(route: str, loaded: LoadedModel) -> Iterator[Trial]:
    return model.trials(loaded, linear.find_layers(loaded))


def claim(loaded: LoadedModel) -> None:
    model.claim(loaded, linear.find_layers(loaded))


def adopt(route: str, loaded: LoadedModel) -> model.PackedLinear:
    running = model.PackedLinear(loaded, linear.find_layers(loaded))
    for table in running.tables:
        table.use_fused_embedding = False
    return running
