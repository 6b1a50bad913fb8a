"""Weight updates under on-policy in vLLM: no keys and values outlive the weights that made them."""

from dataclasses import dataclass
from typing import Any

from kernel_routes.engines import updates
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.updates import Original
from kernel_routes.routes.on_policy import model, pushed

_ATTRIBUTE = "_kernel_routes_prefix_cache"
# Any other call may write weights: RL frameworks add methods of their own to the worker.
_READ_ONLY_CALLS = (
    "compute_weight_checksums",
    "has_incomplete_weight_update",
    "save_sharded_state",
    "synchronize_device",
)


@dataclass
class _PrefixCache:
    is_stale: bool = False
    weights_version: tuple[int, ...] | None = None  # At the end of the last step.


def _cache_of(core: Any) -> _PrefixCache:
    cache: _PrefixCache = vars(core).setdefault(_ATTRIBUTE, _PrefixCache())
    return cache


def _weights_version() -> tuple[int, ...]:
    """A trainer that shares the worker's process can write with no call through the core."""
    route = model.running()
    return (*updates.version(), route.weights_version()) if route else ()


def _call_workers(original: Original, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    if method not in _READ_ONLY_CALLS:
        _cache_of(core).is_stale = True
    return original(core, method, *args, **kwargs)


def _step(original: Original, core: Any) -> Any:
    cache = _cache_of(core)
    has_served = cache.weights_version is not None
    if has_served and (cache.is_stale or cache.weights_version != _weights_version()):
        # Running requests keep their tokens, and compute their keys and values again.
        core.reset_prefix_cache(reset_running_requests=True)
    cache.is_stale = False
    result = original(core)
    cache.weights_version = _weights_version()
    return result


def _reload(
    original: Original,
    vllm_config: Any,
    network: Any,
    weights_iterator: pushed.Named,
    is_checkpoint_format: bool,
) -> None:
    if model.running() and not is_checkpoint_format:
        weights_iterator = pushed.filter_parameters(network, weights_iterator)
    original(vllm_config, network, weights_iterator, is_checkpoint_format)


_CORE = "vllm.v1.engine.core:EngineCore"
HOOKS = (
    Hook(f"{_CORE}.collective_rpc", _call_workers, ("method",)),
    Hook(f"{_CORE}.step", _step),
    Hook(f"{_CORE}.step_with_batch_queue", _step),
    Hook(
        "vllm.model_executor.model_loader.reload.inplace:reload_weights_from_iterator",
        _reload,
        ("vllm_config", "model", "weights_iterator", "is_checkpoint_format"),
        optional=True,
    ),
)
