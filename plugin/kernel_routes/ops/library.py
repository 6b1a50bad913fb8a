"""Registers ops in torch.ops.kernel_routes, and lets eager calls go round the dispatcher.

Through the dispatcher, a Python op costs the host more than most of these kernels cost the GPU. So
an op checks its operands and prepares its launches once for each layout of them, in a plan.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from kernel_routes import envs
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.operands import allocator, guards

Run = Callable[..., Any]  # Takes an op's arguments, and returns its result.
Fill = Callable[..., object]  # Takes the result to fill, and then the arguments.
Operands = Sequence[Tensor | None]

_LIBRARY = torch.library.Library("kernel_routes", "FRAGMENT")
_MOST_PLANS = 1 << 14  # Prefill brings a new layout with each batch size.
_MOST_VARIANTS = 16  # Of layouts that share a key.
_plans: dict[object, Any] = {}  # A run, or where guards tell layouts apart, guards and runs.
_SCALARS = frozenset((bool, int, float, str, type(None), torch.dtype))
_BARE = frozenset((Tensor, Parameter))
_guard = functools.partial(guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def is_traced() -> bool:
    """Whether something follows the ops that are called, and so would miss a bare launch."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


@functools.cache
def _family(kind: Any) -> type | None:
    """Tensor is for those with memory of their own."""
    if issubclass(kind, Tensor):
        return Tensor if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ else None
    return StoredWeight if issubclass(kind, StoredWeight) else None


def _flatten(arguments: Sequence[Any], key: list[object]) -> list[Tensor]:
    """Adds to the key all but the layouts of the tensors, which it returns for guards to check."""
    values, tensors = [*arguments], []
    for value in values:
        if (kind := type(value)) in _SCALARS:
            key.append(value)
        elif kind is list or kind is tuple:
            key += list, len(value)
            values += value
        elif kind is Tensor or (family := _family(value.__class__)) is Tensor:
            key += Tensor, value.data_ptr() % 16, value.nbytes
            tensors.append(value)
        elif family is StoredWeight:
            key += StoredWeight, value.layout, value.data.device, value.data.data_ptr() % 16
            values.append(value.original)
        else:
            key.append(value if isinstance(value, enum.Enum) else kind)
    return tensors


def needs_dispatcher(value: Any) -> bool:
    """Whether there is more to an argument than its value, or its layout and address."""
    if type(value) in (list, tuple):
        return any(map(needs_dispatcher, value))
    if isinstance(value, StoredWeight):
        return needs_dispatcher((value.data, value.original))
    if _family(value.__class__) is Tensor and (
        type(value) is Tensor or isinstance(value, Parameter)
    ):
        return bool(value.is_meta or (value.requires_grad and torch.is_grad_enabled()))
    return type(value) not in _SCALARS and not isinstance(value, enum.Enum)


def _keep(key: object, found: Any) -> None:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = found


def _layer_key(form: object, tensors: Operands) -> object:
    """None where a call must go through the dispatcher, or the guards."""
    if torch.is_grad_enabled() or is_traced():
        return None
    key: tuple[object, ...] = form, envs.TILE.stamp()
    for x in tensors:
        if x is None:
            key += (None,)
        elif type(x) in _BARE:
            key += x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16
        else:
            return None
    return key


def kept_list(form: object, tensors: Operands) -> list[Any]:
    """For the plans of layers that follow from these layouts. It is empty at first."""
    if (key := _layer_key(form, tensors)) is None:
        return []
    if (found := _plans.get(key)) is None:
        _keep(key, found := [])
    return found


class Plans:
    """`plan` takes an op's arguments. What it returns must keep none of their tensors."""

    def __init__(self, plan: Callable[..., Run]) -> None:
        self._plan = plan

    def eagerly(self, *arguments: Any) -> Any:
        """The result, or None if this call must go through the dispatcher."""
        return None if is_traced() else self._run(arguments, True)

    def run(self, *arguments: Any) -> Any:
        return self._run(arguments, False)

    def for_layer(self, form: object, tensors: Operands, *arguments: Any) -> Run | None:
        """`eagerly`'s plan, found sooner. `form` stands for all the arguments but those tensors."""
        if (key := _layer_key((self, form), tensors)) is None:
            return None
        if (run := _plans.get(key)) is None and not needs_dispatcher(arguments):
            _keep(key, run := self._plan(*arguments))
        return run

    def _run(self, arguments: Sequence[Any], is_eager: bool) -> Any:
        # Through the engines' classes of parameter, each attribute would cost microseconds.
        with torch._C.DisableTorchFunctionSubclass():
            parts = [self, is_eager, torch.is_grad_enabled(), envs.TILE.stamp()]
            tensors = _flatten(arguments, parts)
            for checks, run in (variants := _plans.get(key := tuple(parts), [])):
                if all(map(guards.TensorGuards.check, checks, tensors)):
                    return run(*arguments)
            if is_eager and needs_dispatcher(arguments):
                return None
            # Each holds a class, dtype, device, shape, strides and requires_grad. One guard for
            # all the tensors would refuse a tensor that is passed twice.
            checks, run = [*map(_guard, tensors)], self._plan(*arguments)
            _keep(key, [(checks, run), *variants][:_MOST_VARIANTS])
            return run(*arguments)


def planner(outputs: Run, prepare: Callable[..., Fill]) -> Callable[..., Run]:
    """`outputs` checks the arguments and makes the result. `prepare` is called as its fill is."""

    def plan(*arguments: Any) -> Run:
        result = outputs(*arguments)
        is_one = isinstance(result, Tensor)
        outs = [result] if is_one else result
        allocate, is_empty = allocator(*outs), not any(out.numel() for out in outs)
        fill = (lambda *_: None) if is_empty else prepare(result, *arguments)

        def run(*arguments: Any) -> Any:
            outs = allocate(arguments[0])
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


def prepared_op(name: str, outputs: Run, prepare: Callable[..., Fill]) -> Run:
    """Registers an op with the signature of `outputs`, and returns the fast way to call it."""
    plans = Plans(planner(outputs, prepare))
    op = register(name, plans.run, outputs)

    def call(*arguments: Any) -> Any:
        result = plans.eagerly(*arguments)
        return op(*arguments) if result is None else result

    return call
