"""What tests force inside an SGLang worker as it sizes its KV cache.

HARNESS_KV_BYTES  The memory that the cache gets, whatever is free.
HARNESS_KV_CHANGES  JSON: cases, each a list of [owner, setting, value]. The log gives what
    packed-kv would say of this server in each case. Few such servers can start without a GPU.
"""

import enum
import json
import operator
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kernel_routes.engines.hooks import Hook
from kernel_routes.layers.attention import sglang_layers

KV_REASONS = r"Harness: packed-kv's reasons are (.*)"
_PROFILE = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes"


def _changed(runner: Any, owner: str, setting: str, value: Any) -> AbstractContextManager[Any]:
    """`owner` is "settings", or a path from the runner or from its first attention layer."""
    if owner == "settings":
        return mock.patch.dict(runner.server_args._resolved_overrides[-1][1], {setting: value})
    layer, *_ = sglang_layers.find(runner.model).values()
    found = operator.attrgetter(owner)(SimpleNamespace(runner=runner, layer=layer))
    kind = type(getattr(found, setting))
    if issubclass(kind, enum.Enum):
        value = kind[value]
    return mock.patch.object(found, setting, value)


def _log_reasons(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    reasons = []
    for changes in json.loads(os.environ["HARNESS_KV_CHANGES"]):
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(_changed(runner, *change))
            reasons.append(sglang_layers.unsupported_reason(runner, runner.model))
    print(f"Harness: packed-kv's reasons are {json.dumps(reasons)}")
    return original(runner, *args, **kwargs)


def _fixed_bytes(*_: Any) -> int:
    return int(os.environ["HARNESS_KV_BYTES"])


def hooks() -> list[Hook]:
    by_variable = {
        "HARNESS_KV_BYTES": Hook(_PROFILE, _fixed_bytes),
        "HARNESS_KV_CHANGES": Hook(
            "sglang.srt.model_executor.model_runner:ModelRunner.alloc_memory_pool", _log_reasons
        ),
    }
    return [hook for name, hook in by_variable.items() if name in os.environ]
