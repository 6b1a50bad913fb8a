"""vLLM's /metrics is the API process's own, so that process fetches the workers' samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernel_routes.engines import metrics, registration
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.session import session_of

# The core gets this method, since a core answers an unknown one with an error and a worker dies.
_UTILITY = "kernel_routes_samples"


def _of_worker(worker: Any) -> list[metrics.Sample]:
    session = session_of(worker)
    return session.samples() if session else []


def _start_core(original: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    setattr(core, _UTILITY, partial(core.model_executor.collective_rpc, _of_worker))
    return original(core, *args, **kwargs)


async def _fetch(client: Any) -> None:
    try:
        for samples in await client.engine_core.call_utility_async(_UTILITY):
            metrics.publish(samples)
    except Exception as error:  # No metric is worth a server.
        registration.logger("vllm").warning("The routes' metrics could not be read: %s", error)


async def _after_start(original: Callable[..., Any], client: Any) -> None:
    await original(client)
    await _fetch(client)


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
    Hook(f"{_CLIENT}.collective_rpc", _after_call, ("method",)),
)
