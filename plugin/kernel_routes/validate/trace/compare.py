"""Compares outputs with expected ones, under a policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernel_routes.validate.trace.definitions import dtype_name
from kernel_routes.validate.trace.layouts import element_bytes
from kernel_routes.validate.trace.outcomes import Fault
from kernel_routes.validate.trace.policy import Comparison, Policy

Outputs = Mapping[str, Tensor]


def _widened(tensor: Tensor) -> Tensor:
    if dtype_name(tensor.dtype) == "float4_e2m1":  # torch cannot convert it.
        return element_bytes(tensor).view(tensor.shape).long()
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def first_index(marked: Tensor) -> tuple[int, ...]:
    flat = int(marked.flatten().byte().argmax())
    return tuple(map(int, np.unravel_index(flat, tuple(marked.shape))))


def _require_none(wrong: Tensor, cause: str, what: str, actual: Tensor, expected: Tensor) -> None:
    if count := int(wrong.sum()):
        at = first_index(wrong)
        raise Fault(
            cause,
            f"{what} in {count} of {wrong.numel()} elements. "
            f"At {list(at)} it is {actual[at].item()}, and {expected[at].item()} was expected",
        )


def require_same_metadata(name: str, actual: Tensor, expected: Tensor) -> None:
    for cause, found, wanted in (
        ("shape", list(actual.shape), list(expected.shape)),
        ("dtype", dtype_name(actual.dtype), dtype_name(expected.dtype)),
        ("device", actual.device, expected.device),
    ):
        if found != wanted:
            raise Fault(cause, f"{name} has the {cause} {found}, not {wanted}")


def _scores_at(indices: Tensor, rule: Comparison, inputs: Mapping[str, Any]) -> Tensor:
    """NaN for padding."""
    scores = inputs[str(rule.scores)]
    if scores.shape[-1] == 0:
        return torch.full_like(indices, torch.nan, dtype=torch.float64)
    columns = (indices + _per_row(rule.starts, inputs, 0)).clamp(0, scores.shape[-1] - 1)
    return torch.where(indices < 0, torch.nan, scores.double().gather(-1, columns))


def _per_row(name: str | None, inputs: Mapping[str, Any], default: int) -> Any:
    value = None if name is None else inputs[name]
    if value is None:
        return default
    return value.long().unsqueeze(-1) if isinstance(value, Tensor) else value


def _require_equal_scores(
    name: str, actual: Tensor, expected: Tensor, rule: Comparison, inputs: Mapping[str, Any]
) -> None:
    width = inputs[str(rule.scores)].shape[-1]
    beyond = actual >= _per_row(rule.lengths, inputs, width)
    beyond |= actual + _per_row(rule.starts, inputs, 0) >= width
    _require_none(beyond & (actual >= 0), "mismatch", f"{name} leaves its row", actual, expected)
    ours, theirs = actual.sort().values, expected.sort().values
    repeated = (ours[..., 1:] == ours[..., :-1]) & (ours[..., 1:] >= 0)
    if repeated.any():
        raise Fault(
            "mismatch", f"{name} repeats an index in row {list(first_index(repeated)[:-1])}"
        )
    # Padding stays where the reference has it, even if the order of the rest is free.
    padding = ((actual < 0) | (expected < 0)) & (actual != expected)
    _require_none(padding, "mismatch", f"{name} is padded differently", actual, expected)
    ours, theirs = _scores_at(actual, rule, inputs), _scores_at(expected, rule, inputs)
    if not rule.ordered:
        ours, theirs = _sorted(ours), _sorted(theirs)
    _require_none(~_same(ours, theirs), "mismatch", f"{name} picks other scores", ours, theirs)


def _sorted(values: Tensor) -> Tensor:
    if values.is_floating_point():  # A GPU's sort may put a negative NaN first.
        values = torch.where(values.isnan(), torch.nan, values)
    return values.sort().values


def _same(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual == expected) | (actual.isnan() & expected.isnan())


def _require_close(name: str, actual: Tensor, expected: Tensor, rule: Comparison) -> None:
    finite = actual.isfinite() & expected.isfinite()
    what = f"{name} is not finite, or should not be,"
    _require_none(~finite & ~_same(actual, expected), "non_finite", what, actual, expected)
    if not rule.non_finite and not finite.all():
        raise Fault(
            "non_finite",
            f"{name} is not finite, as in the reference. The policy's non_finite allows that",
        )
    if rule.exact:
        wrong = (actual != expected) | (actual.signbit() != expected.signbit())
    else:
        size = torch.where(finite, expected.abs(), 0)
        rms = (size.square().sum() / finite.sum().clamp(min=1)).sqrt()
        wrong = (actual - expected).abs() > rule.atol + rule.rtol * size + rule.rms_tol * rms
    _require_none(wrong & finite, "mismatch", f"{name} differs", actual, expected)


def _comparable(actual: Tensor, expected: Tensor, rule: Comparison) -> tuple[Tensor, Tensor]:
    actual, expected = _widened(actual), _widened(expected)
    return (actual, expected) if rule.ordered else (_sorted(actual), _sorted(expected))


def require_match(
    outputs: Outputs, expected: Outputs, policy: Policy, inputs: Mapping[str, Any]
) -> None:
    for name, wanted in expected.items():
        rule = policy.outputs[name]
        require_same_metadata(name, outputs[name], wanted)
        if rule.scores is not None:
            _require_equal_scores(name, outputs[name].long(), wanted.long(), rule, inputs)
            continue
        actual, wanted = _comparable(outputs[name], wanted, rule)
        if actual.is_floating_point():
            _require_close(name, actual, wanted, rule)
        else:
            _require_none(actual != wanted, "mismatch", f"{name} differs", actual, wanted)


def largest_errors(outputs: Outputs, expected: Outputs, policy: Policy) -> tuple[float, float]:
    """Absolute and relative, over the finite elements. Indices that may tie have no error."""
    absolute = relative = 0.0
    for name, wanted in expected.items():
        if wanted.numel() and policy.outputs[name].scores is None:
            actual, wanted = _comparable(outputs[name], wanted, policy.outputs[name])
            error = (actual.double() - wanted.double()).abs().nan_to_num(0, 0)
            ratio = (error / wanted.abs()).nan_to_num(0, 0)
            absolute = max(absolute, float(error.max()))
            relative = max(relative, float(ratio.max()))
    return absolute, relative


def require_same_bits(outputs: Outputs, first: Outputs) -> None:
    for name, earlier in first.items():
        changed = (element_bytes(outputs[name]) != element_bytes(earlier)).any(dim=1)
        if count := int(changed.sum()):
            raise Fault("unrepeatable", f"{name} changed between runs, in {count} elements")
