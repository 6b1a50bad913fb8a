"""A definition with all that belongs to it, and how that is written to a Trace folder."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.trace.writer import Argument, Snapshot, TraceWriter, Value

# Each workload's name, and its inputs in the definition's order.
Workloads = Iterator[tuple[str, Sequence[Value]]]
INT, FLOAT, BOOL = (Argument(None, dtype) for dtype in (torch.int32, torch.float32, torch.bool))


def bf16(axes: str) -> Argument:
    return Argument(tuple(axes.split()), torch.bfloat16)


def fp32(axes: str) -> Argument:
    return Argument(tuple(axes.split()), torch.float32)


def int32(axes: str) -> Argument:
    return Argument(tuple(axes.split()), torch.int32)


@dataclass(frozen=True)
class Solution:
    name: str
    function: Callable[..., Any]
    hardware: tuple[str, ...] = ("cpu", "cuda")
    needs: tuple[str, ...] = ()
    prepares: bool = False  # The function does what is done once, and returns the rest.


def third_party(
    name: str, function: Callable[..., Any], package: str, hardware: str = "sm_80+"
) -> Solution:
    return Solution(name, function, (hardware,), (package,))


@dataclass(frozen=True)
class Family:
    name: str
    op_type: str
    description: str
    inputs: Mapping[str, Argument]
    outputs: Mapping[str, Argument]
    reference: Callable[..., Any]
    policy: Mapping[str, Any]
    solutions: tuple[Solution, ...]
    workloads: Callable[[bool], Workloads]  # Takes whether they are for a GPU.
    sites: tuple[Site, ...] = ()
    constants: Mapping[str, int] = field(default_factory=dict)
    # From the inputs, the sizes of axes that only outputs have.
    output_axes: Callable[[Mapping[str, Any]], Mapping[str, int]] | None = None

    def site_in(self, engine: str) -> Site | None:
        return next((site for site in self.sites if site.target.startswith(f"{engine}.")), None)

    def write_definition(self, writer: TraceWriter) -> None:
        """With its policy and its solutions."""
        arguments = (*self.inputs.values(), *self.outputs.values())
        writer.definition(
            self.name,
            op_type=self.op_type,
            description=self.description,
            axes={axis: self.constants.get(axis) for a in arguments for axis in a.shape or ()},
            inputs=self.inputs,
            outputs=self.outputs,
            reference=self._source(self.reference),
            policy=self.policy,
        )
        for solution in self.solutions:
            writer.solution(
                f"{self.name}-{solution.name}",
                definition=self.name,
                source=self._source(solution.function, prepares=solution.prepares),
                hardware=solution.hardware,
                dependencies=solution.needs,
                prepare=solution.prepares,
            )

    def write_workload(
        self,
        writer: TraceWriter,
        inputs: Sequence[Value],
        *,
        name: str | None = None,
        outputs: Sequence[Snapshot] | None = None,
    ) -> None:
        named = dict(zip(self.inputs, inputs, strict=True))
        if outputs is None:
            axes = self.output_axes(named) if self.output_axes else None
            writer.workload(self.name, named, name=name, axes=axes)
        else:
            results = dict(zip(self.outputs, outputs, strict=True))
            writer.workload(self.name, named, name=name, outputs=results)

    def _source(self, function: Callable[..., Any], *, prepares: bool = False) -> str:
        """The function's whole module, then the entry points that the format asks for."""
        arguments = f"({', '.join(self.inputs)})"
        call = function.__name__ + arguments
        entries = {"prepare": call, "run": call + arguments} if prepares else {"run": call}
        return inspect.getsource(inspect.getmodule(function) or function) + "".join(
            f"\n\ndef {name}{arguments}:\n    return {body}\n" for name, body in entries.items()
        )
