"""Registers ops in torch.ops.kernel_routes, and lets eager calls go round the dispatcher.

Through the dispatcher, a Python op costs the host more than most of these kernels cost the GPU. So
an op checks its operands and prepares its launches once for each layout of them, in a plan.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from kernel_routes import envs
from kernel_routes.formats.stored import StoredWeight

Run = Callable[..., Any]  # Takes an op's arguments, and returns its result.
Fill = Callable[..., object]  # Takes the result to fill, and then the arguments.

_LIBRARY = torch.library.Library("kernel_routes", "FRAGMENT")
_MOST_PLANS = 4096  # Prefill brings a new layout with each batch size.
_plans: dict[object, Run] = {}
_SCALARS = (bool, int, str, type(None), torch.dtype)


def is_traced() -> bool:
    """Whether something follows the ops that are called, and so would miss a bare launch."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _has_memory(kind: type) -> bool:
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _describe_tensor(t: Tensor) -> object:
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16, t.requires_grad, type(t)


@functools.cache
def _describer(kind: Any) -> Callable[[Any], object]:
    if _has_memory(kind):
        return _describe_tensor
    if issubclass(kind, StoredWeight):
        return lambda w: (w.layout, w.device, w.data.data_ptr() % 16, _layouts((w.original,)))
    return _layouts if kind in (list, tuple) else type


def _layouts(values: Sequence[Any]) -> tuple[object, ...]:
    return tuple([v if type(v) in _SCALARS else _describer(v.__class__)(v) for v in values])


def needs_dispatcher(value: Any) -> bool:
    """Whether there is more to an argument than its value, or its layout and address."""
    if type(value) in (list, tuple):
        return any(map(needs_dispatcher, value))
    if isinstance(value, StoredWeight):
        return needs_dispatcher((value.data, value.original))
    if _has_memory(type(value)) and (type(value) is Tensor or isinstance(value, Parameter)):
        return bool(value.is_meta or (value.requires_grad and torch.is_grad_enabled()))
    return type(value) not in _SCALARS


class Plans:
    """`plan` takes an op's arguments. What it returns must keep none of their tensors."""

    def __init__(self, plan: Callable[..., Run]) -> None:
        self._plan = plan

    def eagerly(self, *arguments: Any) -> Any:
        """The result, or None if this call must go through the dispatcher."""
        return None if is_traced() else self.run(*arguments, is_eager=True)

    def run(self, *arguments: Any, is_eager: bool = False) -> Any:
        # Through the engines' classes of parameter, each attribute would cost microseconds.
        with torch._C.DisableTorchFunctionSubclass():
            key = self, _layouts(arguments), is_eager, torch.is_grad_enabled(), envs.TILE.text()
            run = _plans.get(key)
            if run is None:
                if is_eager and needs_dispatcher(arguments):
                    return None
                if len(_plans) >= _MOST_PLANS:
                    _plans.clear()
                run = _plans[key] = self._plan(*arguments)
            return run(*arguments)


def planner(outputs: Run, prepare: Callable[..., Fill]) -> Callable[..., Run]:
    """`outputs` checks the arguments and makes the result. `prepare` is called as its fill is."""

    def plan(*arguments: Any) -> Run:
        result = outputs(*arguments)
        is_one = isinstance(result, Tensor)
        kinds = [(out.shape, out.dtype) for out in ([result] if is_one else result)]
        is_empty = all(0 in shape for shape, _ in kinds)
        fill = (lambda *_: None) if is_empty else prepare(result, *arguments)

        def run(*arguments: Any) -> Any:
            outs = [arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in kinds]
            fill(result := outs[0] if is_one else outs, *arguments)
            return result

        return run

    return plan


def register(name: str, implementation: Run, fake: Run) -> Any:
    """A new inference op with the fake's signature. It is cheaper to call than a custom_op."""

    def backward(*_: Any) -> None:
        raise RuntimeError(f"kernel_routes::{name} is for inference, and has no gradient.")

    _LIBRARY.define(name + torch.library.infer_schema(fake, mutates_args=()))
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, implementation, device)
    torch.library.register_fake(f"kernel_routes::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"kernel_routes::{name}", backward, lib=_LIBRARY)
    return getattr(torch.ops.kernel_routes, name).default


def register_alias(schema: str, function: Run) -> None:
    """An op that only calls another."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def prepared_op(name: str, outputs: Run, prepare: Callable[..., Fill]) -> Run:
    """Registers an op with the signature of `outputs`, and returns the fast way to call it."""
    plans = Plans(planner(outputs, prepare))
    op = register(name, plans.run, outputs)

    def call(*arguments: Any) -> Any:
        result = plans.eagerly(*arguments)
        return op(*arguments) if result is None else result

    return call
