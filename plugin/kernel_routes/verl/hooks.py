"""Where the plugin meets verl: its driver's config, its workers and its registry of engines."""

import importlib
from collections.abc import Callable
from typing import Any

from kernel_routes import envs
from kernel_routes.engines import after_import, hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.verl import settings

Original = Callable[..., Any]
_ENGINES = "verl.workers.engine"


def _validate_config(
    original: Original, config: Any, use_reference_policy: bool, use_critic: bool
) -> Any:
    """The last that the driver does before it starts Ray."""
    settings.check_run(config, has_critic=use_critic)
    settings.set_up_server(config)
    return original(config, use_reference_policy, use_critic)


def _init_worker(original: Original, worker: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """verl tells an engine nothing of the rollouts."""
    settings.check_roles(config)
    settings.rollouts = settings.Rollouts.of(config.rollout)
    original(worker, config, *args, **kwargs)


def _filter_rows(original: Original, dataset: Any, dataframe: Any) -> Any:
    from kernel_routes.verl import media

    media.check_rows(dataset, dataframe)
    return original(dataset, dataframe)


_HOOKS = (
    Hook(
        "verl.utils.config:validate_config",
        _validate_config,
        ("config", "use_reference_policy", "use_critic"),
    ),
    Hook(
        "verl.utils.dataset.rl_dataset:RLHFDataset.maybe_filter_out_long_prompts",
        _filter_rows,
        ("dataframe",),
    ),
    Hook("verl.workers.engine_workers:ActorRolloutRefWorker.__init__", _init_worker, ("config",)),
)


def _register_engine() -> None:
    from kernel_routes.verl import engine

    engine.register()


def register() -> None:
    envs.validate()
    for hook in _HOOKS:
        hooks.install_on_import(hook, required=True)
    after_import.call(_ENGINES, _register_engine)


def all_hooks() -> tuple[Hook, ...]:
    """For the audit."""
    importlib.import_module("verl.workers.engine")  # First, since that may register ours.
    from kernel_routes.verl import engine

    return *_HOOKS, *engine.HOOKS
