"""Records an engine's own calls, with their layouts and results, into a Trace folder."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernel_routes import envs
from kernel_routes.engines import registration
from kernel_routes.engines.hooks import Hook
from kernel_routes.errors import KernelRoutesError
from kernel_routes.validate.suite.definitions import linear, topk
from kernel_routes.validate.suite.family import Family
from kernel_routes.validate.trace.writer import TraceWriter, snapshot

MOST_CALLS = 8  # Of one definition.
MOST_BYTES = 1 << 30  # Of all.
_MOST_SMALL_BATCH = 32
# From the engine's arguments by name: the definition and its inputs, or None if it has none.
Call = tuple[Family, Sequence[Any]] | None
Translate = Callable[[Mapping[str, Any]], Call]


class _Recorder:
    def __init__(self, folder: Path, log: logging.Logger) -> None:
        self._folder = folder
        self._log = log
        self._seen: dict[str, set[object]] = {}
        self._bytes_left = MOST_BYTES

    def admits(self, family: Family, inputs: Sequence[Any]) -> bool:
        """Only the first call of each layout, since most repeat for every layer and step."""
        seen = self._seen.setdefault(family.name, set())
        layout = tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in inputs)
        if len(seen) >= MOST_CALLS or layout in seen or _nbytes(inputs) > self._bytes_left:
            return False
        seen.add(layout)
        return True

    def write(self, family: Family, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        try:
            nbytes = _nbytes([*(getattr(x, "values", x) for x in inputs), *outputs])
            if nbytes > self._bytes_left:
                return
            self._bytes_left -= nbytes
            writer = TraceWriter(self._folder, keep_existing=True)  # It may be an older release's.
            family.write_definition(writer)
            family.write_workload(writer, inputs, outputs=[snapshot(out) for out in outputs])
            self._log.info("Recorded a call of %s in %s.", family.name, self._folder)
        except (KernelRoutesError, OSError) as error:  # A full disk must not stop the server.
            self._log.warning("A call of %s was not recorded. %s", family.name, error)


def _nbytes(values: Sequence[Any]) -> int:
    return sum(x.nbytes for x in values if isinstance(x, Tensor))


@functools.cache
def _recorder(folder: Path, engine: str) -> _Recorder:
    return _Recorder(folder, registration.logger(engine))


_pauses: list[object] = []


def paused(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A wrapper for warm-ups, whose dummy batches would use the allowance up."""
    _pauses.append(original)
    try:
        return original(*args, **kwargs)
    finally:
        _pauses.pop()


def _can_read_tensors() -> bool:
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not is_capturing and torch._guards.detect_fake_mode() is None


def hook(
    target: str, parameters: tuple[str, ...], translate: Translate, fills: str | None = None
) -> Hook:
    """`fills` names the parameter that takes the result, if that is not returned."""
    engine = target.partition(".")[0]

    def record(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _pauses or not _can_read_tensors():
            return original(*args, **kwargs)
        folder = envs.RECORD.get()
        if folder is None or (dist.is_initialized() and dist.get_rank() != 0):
            return original(*args, **kwargs)
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        recorder = _recorder(folder, engine)
        call = translate(bound.arguments)
        if call is None or not recorder.admits(*call):
            return original(*args, **kwargs)
        family, inputs = call
        before = [snapshot(x) if isinstance(x, Tensor) else x for x in inputs]
        result = original(*args, **kwargs)
        outputs = bound.arguments[fills] if fills else result
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs[: len(family.outputs)]
        recorder.write(family, before, outputs)
        return result

    return Hook(target, record, parameters)


def native_hook(
    engine: str, family: Family, applies: Callable[[Mapping[str, Any]], bool] = lambda _: True
) -> Hook:
    """For a call site that begins with the definition's own arguments."""
    site = family.site_in(engine)
    assert site is not None
    names = tuple(family.inputs)

    def translate(call: Mapping[str, Any]) -> Call:
        if not applies(call):
            return None
        return family, [call[name] for name in names]

    return hook(site.target, names, translate)


def linear_call(call: Mapping[str, Any]) -> Call:
    """For `apply(layer, x, bias)`. A platform that repacks a weight leaves none to record."""
    x = call["x"]
    weight = call["layer"].weight
    if not isinstance(x, Tensor) or x.ndim != 2 or weight.shape[1:] != x.shape[1:]:
        return None
    family = linear.SMALL_BATCH if len(x) <= _MOST_SMALL_BATCH else linear.LARGE_BATCH
    return family, (x, weight, call["bias"])


def topk_call(score: Tensor, lengths: Tensor, k: int, starts: Tensor | None = None) -> Call:
    if starts is None:
        return topk.LEADING, (score, lengths, k)
    return topk.OFFSET, (score, lengths, k, starts)
