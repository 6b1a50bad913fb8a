"""Turns a folder's code into functions. This runs it, so only worker processes come here."""

import __future__

import importlib
import inspect
import math
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from kernel_routes.validate.trace.definitions import Definition
from kernel_routes.validate.trace.documents import inside
from kernel_routes.validate.trace.outcomes import Fault
from kernel_routes.validate.trace.solutions import Solution

Function = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    run: Function
    prepare: Function | None
    destination_passing: bool


def load_reference(definition: Definition) -> Callable[[dict[str, Any]], Any]:
    module = sys.modules["_reference"] = types.ModuleType("_reference")
    # Older fi_trace dumps use these, and names from typing, without importing them.
    vars(module).update(torch=torch, math=math, F=torch.nn.functional)
    flags = __future__.annotations.compiler_flag
    code = compile(definition.reference or "", f"<{definition.name}>", "exec", flags)
    exec(code, vars(module))
    function: Function = getattr(module, definition.reference_name)
    # By name where it can be, so that a tool which sorts JSON keys cannot swap two inputs.
    parameters = inspect.signature(function).parameters.values()
    if set(definition.inputs) <= {p.name for p in parameters if p.kind != p.POSITIONAL_ONLY}:
        return lambda inputs: function(**inputs)
    return lambda inputs: function(*inputs.values())


def load_kernel(solution: Solution, scratch: Path) -> Kernel:
    """The sources become real files, which Triton needs. A second call finds them imported."""
    package = f"_solution_{solution.sha256[:16]}"
    root = scratch / package
    if package not in sys.modules:
        for relative, content in solution.sources.items():
            path = inside(root, relative)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, encoding="utf-8")
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(root)]
        sys.path.append(str(root))  # Its files may import each other by plain name.

    def function(entry: str) -> Function:
        file, name = entry.split("::")
        module = ".".join((package, *PurePosixPath(file).with_suffix("").parts))
        found: Function = getattr(importlib.import_module(module), name)
        return found

    prepare = None if solution.prepare is None else function(solution.prepare)
    return Kernel(function(solution.entry_point), prepare, solution.destination_passing)


def named_outputs(result: Any, definition: Definition, device: str) -> dict[str, Tensor]:
    names = list(definition.outputs)
    if isinstance(result, dict):
        result = [result.get(name) for name in names]
    values = list(result) if isinstance(result, tuple | list) else [result]
    if len(values) != len(names):
        raise Fault("shape", f"{len(values)} outputs were returned for {', '.join(names)}")
    outputs = dict(zip(names, values, strict=True))
    for name, argument in definition.outputs.items():
        if argument.shape is None and isinstance(outputs[name], int | float):
            outputs[name] = torch.tensor(outputs[name], dtype=argument.dtype, device=device)
        if not isinstance(outputs[name], Tensor):
            raise Fault("shape", f"{name} is a {type(outputs[name]).__name__}, not a tensor")
    return outputs
