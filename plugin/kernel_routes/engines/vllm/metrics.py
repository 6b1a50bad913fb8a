"""vLLM's /metrics is the API process's own, so that process fetches the workers' samples."""

import weakref
from collections.abc import Callable
from typing import Any

from kernel_routes.engines import metrics, registration
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.session import session_of

# The core gets this method, since a core answers an unknown one with an error and a worker dies.
_UTILITY = "kernel_routes_samples"
_clients_to_poll: weakref.WeakSet[Any] = weakref.WeakSet()


def _of_worker(worker: Any) -> list[metrics.Sample]:
    session = session_of(worker)
    return session.samples() if session else []


class _Sampler:
    """Asks a core's workers."""

    def __init__(self, core: Any) -> None:
        self._core = weakref.proxy(core)
        self._asked: Any = None

    def __call__(self, must_be_fresh: bool) -> Any:
        """Waiting would drain a busy core's steps, so a poll gets the answer to the one before."""
        earlier = self._asked
        self._asked = self._core.model_executor.collective_rpc(_of_worker, non_block=True)
        if must_be_fresh or earlier is None or not self._core.scheduler.has_unfinished_requests():
            return self._asked.result()
        return earlier.result()


def _start_core(original: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    setattr(core, _UTILITY, _Sampler(core))
    return original(core, *args, **kwargs)


async def _fetch(client: Any, *, must_be_fresh: bool = True) -> None:
    try:
        for samples in await client.engine_core.call_utility_async(_UTILITY, must_be_fresh):
            metrics.publish(samples)
            if metrics.change_while_serving(samples):
                _clients_to_poll.add(client)
    except Exception as error:  # No metric is worth a server.
        registration.logger("vllm").warning("The routes' metrics could not be read: %s", error)


async def _after_start(original: Callable[..., Any], client: Any) -> None:
    await original(client)
    await _fetch(client)


async def _after_logging(original: Callable[..., Any], client: Any, *args: Any) -> None:
    await original(client, *args)
    if client in _clients_to_poll:
        await _fetch(client, must_be_fresh=False)


async def _after_call(
    original: Callable[..., Any], client: Any, method: Any, *args: Any, **kwargs: Any
) -> Any:
    result = await original(client, method, *args, **kwargs)
    if "weight" in str(method):  # RL frameworks add update methods of their own.
        await _fetch(client)
    return result


_CLIENT = "vllm.v1.engine.async_llm:AsyncLLM"
HOOKS = if_present(
    # Not __init__, which is under way when it loads the plugins.
    Hook("vllm.v1.engine.core:EngineCore._initialize_kv_caches", _start_core),
    # The API server calls this once, when the engine is ready.
    Hook(f"{_CLIENT}.reset_mm_cache", _after_start),
    Hook(f"{_CLIENT}.do_log_stats", _after_logging),  # It calls this every ten seconds.
    Hook(f"{_CLIENT}.collective_rpc", _after_call, ("method",)),
)
