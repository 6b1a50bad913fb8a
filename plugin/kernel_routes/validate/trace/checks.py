"""Every check of one solution on one workload."""

import contextlib
from collections.abc import Iterator

import torch

from kernel_routes.validate.trace import compare, layouts
from kernel_routes.validate.trace.calls import Call, Case, synchronize
from kernel_routes.validate.trace.loading import Kernel
from kernel_routes.validate.trace.outcomes import Fault, Outcome, describe
from kernel_routes.validate.trace.poison import POISONS, require_written


@contextlib.contextmanager
def _diagnosing(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        if outcome.diagnostic != "failed":
            outcome.diagnostic = "failed"
            outcome.diagnostic_message = fault.message


def judge(outputs: compare.Outputs, case: Case, outcome: Outcome) -> None:
    policy = case.problem.policy
    absolute, relative = compare.largest_errors(outputs, case.expected, policy)
    outcome.max_absolute_error = max(outcome.max_absolute_error, absolute)
    outcome.max_relative_error = max(outcome.max_relative_error, relative)
    if policy.diagnostic is not None:
        outcome.diagnostic = outcome.diagnostic or "passed"
        with _diagnosing(outcome):
            compare.require_match(outputs, case.expected, policy.diagnostic, case.inputs)
    compare.require_match(outputs, case.expected, policy, case.inputs)


def _check_repeat(
    outputs: compare.Outputs, first: compare.Outputs, case: Case, outcome: Outcome
) -> None:
    policy = case.problem.policy
    try:
        compare.require_same_bits(outputs, first)
    except Fault:
        if policy.diagnostic is not None and policy.diagnostic.repeatable:
            with _diagnosing(outcome):
                raise
        if policy.repeatable:
            raise
        judge(outputs, case, outcome)


def _check_recording(outputs: compare.Outputs, case: Case) -> str:
    policy = case.problem.policy
    recorded = {name: source.load(case.device) for name, source in case.workload.recorded.items()}
    expected = {name: case.expected[name] for name in recorded}
    try:
        compare.require_match(recorded, expected, policy, case.inputs)
    except Fault as fault:  # No solution could match both.
        return f"not compared, since the recording itself breaks the policy: {fault.message}"
    compare.require_match(outputs, recorded, policy, case.inputs)
    return "passed"


def _check_views(
    changed: dict[str, layouts.Layout], kernel: Kernel, case: Case, outcome: Outcome
) -> str:
    """A solution may raise an error for a layout, but may not return a wrong result."""
    try:
        outputs = Call(case, kernel, case.workload.layouts | changed).checked()
    except (Fault, torch.OutOfMemoryError):
        raise
    except Exception as error:
        synchronize(case.device)  # Raises again if this was a fault on the GPU.
        return f"refused: {describe(error)}"
    judge(outputs, case, outcome)
    return "passed"


def check(kernel: Kernel, case: Case, repeats: int, outcome: Outcome) -> None:
    """Raises at the first fault, with `outcome.stage` saying where."""
    outcome.stage = "call"
    call = Call(case, kernel, case.workload.layouts)
    first = call.checked()
    poisoned = [call.checked(byte) for byte in POISONS]
    require_written(*poisoned)
    judge(first, case, outcome)
    outcome.stage = "repeat"
    for _ in range(repeats - 1):
        # The poisoned calls count as repeats.
        _check_repeat(poisoned.pop() if poisoned else call.checked(), first, case, outcome)
    del call
    if kernel.prepare is not None:
        outcome.stage = "unprepared"
        judge(Call(case, kernel, case.workload.layouts, prepared=False).checked(), case, outcome)
    if case.workload.recorded:
        outcome.stage = "recorded"
        outcome.checks["recorded"] = _check_recording(first, case)
    viewed = {name: t for name, t in case.tensors.items() if name in case.problem.policy.views}
    for stage, arrange in (("strided", layouts.strided), ("offset", layouts.offset)):
        changed = {name: arrange(tensor) for name, tensor in viewed.items()}
        if any(changed[name] != layouts.Layout.dense(viewed[name].shape) for name in viewed):
            outcome.stage = stage
            outcome.checks[stage] = _check_views(changed, kernel, case, outcome)
    outcome.stage = None
