"""One solution, bound to one workload's inputs in one layout."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernel_routes.validate.trace import poison
from kernel_routes.validate.trace.compare import require_same_metadata
from kernel_routes.validate.trace.folder import Problem
from kernel_routes.validate.trace.layouts import Layout, place, storage_bytes
from kernel_routes.validate.trace.loading import Kernel, named_outputs
from kernel_routes.validate.trace.outcomes import Fault
from kernel_routes.validate.trace.workloads import Workload


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


@dataclass(frozen=True)
class Case:
    """A workload in memory. No solution is ever given these tensors."""

    problem: Problem
    workload: Workload
    device: str
    inputs: dict[str, Any]
    expected: dict[str, Tensor]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Tensor)}


class Call:
    def __init__(
        self, case: Case, kernel: Kernel, layouts: Mapping[str, Layout], prepared: bool = True
    ) -> None:
        self.case = case
        self.kernel = kernel
        self._tensors = {
            name: place(values, layouts.get(name) or Layout.dense(values.shape))
            for name, values in case.tensors.items()
        }
        self._geometry = {name: (t.shape, Layout.of(t)) for name, t in self._tensors.items()}
        self._saved = {name: storage_bytes(t).clone() for name, t in self._tensors.items()}
        self._arguments = list((case.inputs | self._tensors).values())
        self._destinations: dict[str, Tensor] = {}
        self._function = (
            kernel.prepare(*self._arguments) if kernel.prepare and prepared else kernel.run
        )
        self._make_destinations(poison.POISONS[0])

    def restore_inputs(self) -> None:
        for name, tensor in self._tensors.items():
            storage_bytes(tensor).copy_(self._saved[name])

    def _make_destinations(self, byte: int) -> None:
        if self.kernel.destination_passing:
            expected = self.case.expected
            self._destinations = {
                name: poison.destination(expected[name], byte) for name in expected
            }

    def __call__(self) -> Any:
        """The bare call, as it is timed."""
        return self._function(*self._arguments, *self._destinations.values())

    def outputs(self, result: Any) -> dict[str, Tensor]:
        if self.kernel.destination_passing:
            return self._destinations
        return named_outputs(result, self.case.problem.definition, self.case.device)

    def checked(self, byte: int | None = None) -> dict[str, Tensor]:
        """Calls, checks all but the outputs' values, and returns copies of the outputs.

        A call that may compile takes no `byte`, so that the compiler sees torch as it is.
        """
        filler = poison.POISONS[0] if byte is None else byte
        self._make_destinations(filler)
        with contextlib.ExitStack() as stack:
            if byte is not None:
                stack.enter_context(poison.poisoned_allocations(self.case.expected, byte))
            result = self()
        synchronize(self.case.device)
        outputs = {name: output.clone() for name, output in self.outputs(result).items()}
        for name, output in outputs.items():
            require_same_metadata(name, output, self.case.expected[name])
        for name, output in self._destinations.items():
            poison.require_margins(name, output, filler)
        for name in self._tensors:
            self._require_unchanged(name)
        if self.case.problem.policy.mutates:
            self.restore_inputs()
        return outputs

    def _require_unchanged(self, name: str) -> None:
        tensor = self._tensors[name]
        saved = self._saved[name]
        shape, layout = self._geometry[name]
        memory = storage_bytes(tensor)
        if (tensor.shape, Layout.of(tensor), memory.shape) != (shape, layout, saved.shape):
            raise Fault("mutated_input", f"the input {name} has a new shape or layout")
        may_change = name in self.case.problem.policy.mutates
        if may_change:  # Its elements may, and the memory between them may not.
            memory = storage_bytes(place(tensor, layout))
            saved = storage_bytes(tensor)
        if count := int((memory != saved).sum()):
            what = "next to" if may_change else "of"
            raise Fault("mutated_input", f"{count} bytes {what} the input {name} were changed")
