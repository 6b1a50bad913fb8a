"""Registers ops in torch.ops.kernel_routes, and lets eager calls go round the dispatcher.

Through the dispatcher, a Python op costs the host more than most of these kernels cost the GPU. So
a call checks its operands and prepares its launches once for each layout of them, in a plan. Ops,
routed layers and chains of layers all get their plans from `find_plan`.
"""

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from kernel_routes import envs
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.operands import allocator

Run = Callable[..., Any]  # Takes an op's arguments, and returns its result.
Fill = Callable[..., object]  # Takes the result to fill, and then the arguments.
Plan = TypeVar("Plan")

_LIBRARY = torch.library.Library("kernel_routes", "FRAGMENT")
_MOST_PLANS = 1 << 14  # Prefill brings a new layout with each batch size.
_SCALARS = frozenset((bool, int, float, str, type(None), torch.dtype))
_plans: dict[Hashable, Any] = {}

# Through the engines' classes of parameter, each attribute of a tensor would cost microseconds.
_as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def is_traced() -> bool:
    """Whether something follows the ops that are called, and so would miss a bare launch."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


@functools.cache
def _base_class(kind: Any) -> type | None:
    """StoredWeight, or Tensor for a tensor with memory of its own, which a fake one lacks."""
    if issubclass(kind, StoredWeight):
        return StoredWeight
    if issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return Tensor
    return None


def needs_dispatcher(value: Any) -> bool:
    """Whether there is more to an argument than its value, or its layout and address."""
    kind: Any = type(value)
    if kind is list or kind is tuple:
        return any(needs_dispatcher(each) for each in value)
    if isinstance(value, StoredWeight):
        return needs_dispatcher(value.data) or needs_dispatcher(value.original)
    if _base_class(kind) is Tensor and (kind is Tensor or isinstance(value, Parameter)):
        return bool(value.is_meta or (value.requires_grad and torch.is_grad_enabled()))
    return kind not in _SCALARS and not isinstance(value, enum.Enum)


def _add_layouts(key: list[object], tensors: list[Tensor]) -> None:
    has_grad = torch.is_grad_enabled()
    for x in tensors:
        needs_grad = has_grad and x.requires_grad
        key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, needs_grad


def _plan_key(owner: Hashable, operands: tuple[Any, ...], is_eager: bool) -> Hashable:
    """All that a plan may depend on: scalars' values, and tensors' layouts but not addresses."""
    key: list[object] = [owner, is_eager, envs.TILE.stamp()]
    tensors = []
    has_subclasses = False
    values = list(operands)  # What is nested in a value is appended, and has its turn later.
    for value in values:
        kind: Any = type(value)
        if kind in _SCALARS:
            key.append(value)
        elif kind is Tensor or kind is Parameter:
            key.append(Tensor)
            tensors.append(value)
        elif kind is list or kind is tuple:
            key += list, len(value)
            values += value
        elif (base := _base_class(kind)) is StoredWeight:
            key += StoredWeight, value.layout, value.data.device, value.data.data_ptr() % 16
            values.append(value.original)
        elif base is Tensor:
            key.append(kind)
            tensors.append(value)
            has_subclasses = True
        elif isinstance(value, enum.Enum):
            key.append(value)
        else:
            key.append(kind)
    if has_subclasses:
        with _as_plain_tensors():
            _add_layouts(key, tensors)
    else:
        _add_layouts(key, tensors)
    return tuple(key)


def find_plan(
    owner: Hashable,
    operands: tuple[Any, ...],
    make_plan: Callable[..., Plan | None],
    arguments: tuple[Any, ...],
    is_eager: bool = True,
) -> Plan | None:
    """The cached plan for operands of these layouts, or else a new `make_plan(*arguments)`.

    `owner` says whose plan it is, and holds whatever else it depends on. A plan must keep no tensor
    alive. The result is None if `make_plan` gives none, or if an eager call must go through the
    dispatcher. A call that is not eager has come through it already.
    """
    if is_eager and is_traced():
        return None
    key = _plan_key(owner, operands, is_eager)
    plan: Plan | None = _plans.get(key)
    if plan is not None:
        return plan
    with _as_plain_tensors():
        if is_eager and needs_dispatcher(operands):
            return None
        plan = make_plan(*arguments)
    if plan is not None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan


class PlannedOp:
    """Runs an op by its plans. `make_plan` and the plans take the op's arguments."""

    def __init__(self, make_plan: Callable[..., Run]) -> None:
        self._make_plan = make_plan

    def try_eager(self, *arguments: Any) -> Any:
        """The result, or None if this call must go through the dispatcher."""
        plan = find_plan(self, arguments, self._make_plan, arguments)
        if plan is None:
            return None
        with _as_plain_tensors():
            return plan(*arguments)

    def run(self, *arguments: Any) -> Any:
        """For the dispatcher, and for callers that nothing traces or differentiates."""
        plan = find_plan(self, arguments, self._make_plan, arguments, is_eager=False)
        assert plan is not None
        with _as_plain_tensors():
            return plan(*arguments)


def _fill_nothing(*_: Any) -> None:
    """An empty result needs no launch."""


def planner(outputs: Run, prepare: Callable[..., Fill]) -> Callable[..., Run]:
    """Builds `make_plan` for an op that allocates its result and then fills it.

    `outputs` checks the arguments and makes an example of the result. `prepare` takes that example
    and the arguments, as the `Fill` that it returns will.
    """

    def make_plan(*arguments: Any) -> Run:
        example = outputs(*arguments)
        is_single = isinstance(example, Tensor)
        examples = [example] if is_single else example
        allocate = allocator(*examples)
        is_empty = all(each.numel() == 0 for each in examples)
        fill = _fill_nothing if is_empty else prepare(example, *arguments)

        def run(*arguments: Any) -> Any:
            outs = allocate(arguments[0])
            result = outs[0] if is_single else outs
            fill(result, *arguments)
            return result

        return run

    return make_plan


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
    planned = PlannedOp(planner(outputs, prepare))
    op = register(name, planned.run, outputs)

    def call(*arguments: Any) -> Any:
        result = planned.try_eager(*arguments)
        return op(*arguments) if result is None else result

    return call
