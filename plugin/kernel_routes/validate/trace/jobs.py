"""What worker processes do. Each job yields as it goes, so a crash loses only the step at hand."""

import contextlib
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kernel_routes.validate.trace import checks, latency
from kernel_routes.validate.trace.calls import Call, Case, synchronize
from kernel_routes.validate.trace.definitions import Definition
from kernel_routes.validate.trace.folder import Problem
from kernel_routes.validate.trace.loading import load_kernel, load_reference, named_outputs
from kernel_routes.validate.trace.outcomes import Fault, Outcome, describe
from kernel_routes.validate.trace.solutions import Solution
from kernel_routes.validate.trace.workloads import Workload, load_inputs


@dataclass(frozen=True)
class Bench:
    """What the jobs of one definition share."""

    problem: Problem
    device: str
    scratch: Path  # Holds the reference's outputs, and the solutions' sources.
    repeats: int

    def answer_file(self, index: int) -> Path:
        return self.scratch / f"{index}.pt"

    def case(self, index: int) -> Case:
        workload = self.problem.workloads[index]
        inputs = load_inputs(self.problem.definition, workload, self.device)
        expected = torch.load(self.answer_file(index), self.device, weights_only=True)
        return Case(self.problem, workload, self.device, inputs, expected)


Pending = list[tuple[int, Outcome]]  # Workloads by number, and what is known of each so far.


@contextlib.contextmanager
def _recording(outcome: Outcome, cause: str = "error") -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Fault as fault:
        outcome.stop(fault)
    except ModuleNotFoundError as error:
        outcome.stop(Fault("missing_dependency", f"needs {error.name or error}"))
    except Exception as error:
        # Once a call has worked, a solution can no longer decline the workload.
        if isinstance(error, NotImplementedError) and outcome.stage == "call":
            outcome.stop(Fault("unsupported", str(error)[:2000] or "not implemented"))
        else:
            traceback.print_exc(file=sys.stderr)
            outcome.stop(Fault(cause, describe(error)))


def _require_constraints(definition: Definition, names: dict[str, object]) -> None:
    for constraint in definition.constraints:
        try:
            holds = bool(eval(constraint, {"torch": torch, **names}))
        except Exception:  # Public definitions also use the field for prose.
            continue
        if not holds:
            raise Fault("reference", f"the workload breaks the constraint {constraint}")


def _as_declared(name: str, output: Tensor, definition: Definition, workload: Workload) -> Tensor:
    argument = definition.outputs[name]
    shape = [workload.axes.get(axis) for axis in argument.shape or ()]
    sizes = zip(shape, output.shape, strict=False)
    if len(shape) != output.dim() or any(size not in (None, found) for size, found in sizes):
        raise Fault("reference", f"{name} has the shape {list(output.shape)}, not {shape}")
    return output.to(
        "cpu", argument.dtype or output.dtype, memory_format=torch.contiguous_format, copy=True
    )


def compute_references(bench: Bench, pending: Pending) -> Iterator[Outcome]:
    definition = bench.problem.definition
    reference = None
    for index, outcome in pending:
        workload = bench.problem.workloads[index]
        with _recording(outcome):
            if reference is None:
                reference = load_reference(definition)
            inputs = load_inputs(definition, workload, bench.device)
            _require_constraints(definition, workload.axes | inputs)
            synchronize(bench.device)
            start = time.perf_counter()
            result = reference(inputs)
            synchronize(bench.device)
            outcome.reference_us = 1e6 * (time.perf_counter() - start)
            outputs = named_outputs(result, definition, bench.device)
            answer = {n: _as_declared(n, outputs[n], definition, workload) for n in outputs}
            torch.save(answer, bench.answer_file(index))
        yield outcome


def _free_memory(bench: Bench) -> None:
    """This process now waits, while others need the GPU."""
    if bench.device != "cpu":
        with contextlib.suppress(RuntimeError):  # After a fault, every CUDA call raises.
            torch.cuda.empty_cache()


def check_solution(bench: Bench, pending: Pending, solution: Solution) -> Iterator[Outcome]:
    loading = Outcome(stage="load")
    with _recording(loading, "load"):
        kernel = load_kernel(solution, bench.scratch)
    for index, outcome in pending:
        if loading.cause is not None:
            yield loading
            continue
        with _recording(outcome):
            checks.check(kernel, bench.case(index), bench.repeats, outcome)
        yield outcome
    _free_memory(bench)


def time_solution(bench: Bench, pending: Pending, solution: Solution) -> Iterator[Outcome]:
    for index, outcome in pending:
        with _recording(outcome):
            kernel = load_kernel(solution, bench.scratch)
            layouts = bench.problem.workloads[index].layouts
            latency.measure(Call(bench.case(index), kernel, layouts), outcome)
        yield outcome
    _free_memory(bench)
