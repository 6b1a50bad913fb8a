"""Adds definitions, solutions, workloads and recorded calls to a Trace folder."""

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kernel_routes import files
from kernel_routes.validate.trace.definitions import (
    Argument,
    Definition,
    digest,
    dtype_name,
    parse_definition,
    read_definitions,
)
from kernel_routes.validate.trace.documents import FolderError, file_name, inside, parse, read_json
from kernel_routes.validate.trace.layouts import Layout
from kernel_routes.validate.trace.policy import POLICY_FILE, parse_policy

__all__ = ["Argument", "Random", "Snapshot", "TraceWriter", "Value", "snapshot"]


@dataclass(frozen=True)
class Random:
    """Gaussian values times `scale`, made from a seed when needed and never stored."""

    shape: Sequence[int]
    scale: float = 1.0
    seed: int | None = None  # By default, from the names of the workload and the input.


@dataclass(frozen=True)
class Snapshot:
    values: Tensor
    layout: Layout


Value = Tensor | Snapshot | Random | bool | int | float | None


def snapshot(tensor: Tensor) -> Snapshot:
    """A tensor's present values and layout. Take it before a call that may change them."""
    values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return Snapshot(values.contiguous(), Layout.of(tensor))


def _argument_json(argument: Argument) -> dict[str, Any]:
    dtype = "unknown" if argument.dtype is None else dtype_name(argument.dtype)
    document: dict[str, Any] = {"shape": argument.shape, "dtype": dtype}
    if argument.optional:
        document["optional"] = True
    return document


def _to_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


class TraceWriter:
    """Only ever adds. Several processes may write to one folder."""

    def __init__(self, folder: Path, *, keep_existing: bool = False) -> None:
        """With `keep_existing`, the folder's version of a definition or solution is no error."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._keep_existing = keep_existing
        self._definitions: dict[str, Definition] = {}

    def definition(
        self,
        name: str,
        *,
        op_type: str,
        axes: Mapping[str, int | None],
        inputs: Mapping[str, Argument],
        outputs: Mapping[str, Argument],
        reference: str,
        policy: Mapping[str, Any] | None = None,
        description: str | None = None,
        tags: Sequence[str] = (),
        constraints: Sequence[str] = (),
    ) -> None:
        """An axis of size None varies by workload. `policy` is the entry for policy.json."""
        document = {
            "name": name,
            "op_type": op_type,
            "description": description,
            "tags": list(tags),
            "axes": {
                axis: {"type": "var"} if size is None else {"type": "const", "value": size}
                for axis, size in axes.items()
            },
            "constraints": list(constraints),
            "inputs": {key: _argument_json(item) for key, item in inputs.items()},
            "outputs": {key: _argument_json(item) for key, item in outputs.items()},
            "reference": reference,
        }
        definition = parse_definition(parse(_to_json(document), f"the definition {name}"))
        parse_policy(parse(_to_json(policy or {}), f"the policy of {name}"), definition)
        with self._locked():
            held = self._create(
                f"definitions/{file_name(op_type)}/{file_name(name)}.json", document
            )
            if policy:
                self._add_policy(name, policy)
            self._definitions[name] = parse_definition(read_json(held))

    def solution(
        self,
        name: str,
        *,
        definition: str,
        source: str,
        hardware: Sequence[str] = ("cpu", "cuda"),
        dependencies: Sequence[str] = (),
        destination_passing: bool = False,
        prepare: bool = False,
        author: str = "kernel-routes",
        description: str | None = None,
    ) -> None:
        """`source` defines `run`, and with `prepare` a function of that name too."""
        spec = {
            "language": "python",
            "target_hardware": list(hardware),
            "entry_point": "main.py::run",
            "dependencies": list(dependencies),
            "destination_passing_style": destination_passing,
        }
        document = {
            "name": name,
            "definition": definition,
            "author": author,
            "description": description,
            "spec": spec | ({"prepare": "main.py::prepare"} if prepare else {}),
            "sources": [{"path": "main.py", "content": source}],
        }
        with self._locked():
            self._create(
                f"solutions/{self._subfolder(definition)}/{file_name(name)}.json", document
            )

    def workload(
        self,
        definition: str,
        inputs: Mapping[str, Value],
        *,
        name: str | None = None,
        axes: Mapping[str, int] | None = None,
        outputs: Mapping[str, Tensor | Snapshot] | None = None,
    ) -> str:
        """Appends a workload, or with `outputs` a recorded call, and returns its uuid.

        Sizes come from the tensors. `axes` gives those that no tensor shows.
        """
        with self._locked():
            subfolder = self._subfolder(definition)
        name = name or uuid.uuid4().hex
        if outputs and any(isinstance(value, Random) for value in inputs.values()):
            raise FolderError(f"{name}: a recorded call cannot have random inputs.")
        blob = f"blob/workloads/{subfolder}/{file_name(name)[:60]}-{digest(name)[:8]}.safetensors"
        entry = _Entry(self._definitions[definition], name, blob, axes or {})
        workload = entry.to_json(inputs, outputs)
        line = {
            "definition": definition,
            "solution": None,
            "workload": workload,
            "evaluation": None,
        }
        with self._locked():
            if entry.tensors:
                if self._path(blob).exists():
                    raise FolderError(f"{definition} already has a workload called {name}.")
                safetensors.torch.save_file(entry.tensors, self._path(blob))
            with self._path(f"workloads/{subfolder}.jsonl").open("ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                start = "" if file.read() in (b"", b"\n") else "\n"
                file.write(f"{start}{json.dumps(line, ensure_ascii=False)}\n".encode())
        return name

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _subfolder(self, definition: str) -> str:
        if definition not in self._definitions:
            self._definitions = read_definitions(self.folder)
        if definition not in self._definitions:
            raise FolderError(f"{self.folder} has no definition called {definition}.")
        return f"{file_name(self._definitions[definition].op_type)}/{file_name(definition)}"

    def _path(self, relative: str) -> Path:
        path = inside(self.folder, relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _create(self, relative: str, document: object) -> Path:
        path = self._path(relative)
        if not path.exists():
            path.write_text(_to_json(document), encoding="utf-8")
        elif not self._keep_existing and _to_json(read_json(path).value) != _to_json(document):
            raise FolderError(f"{path} exists, with other content. Use another name or folder.")
        return path

    def _add_policy(self, name: str, policy: Mapping[str, Any]) -> None:
        """An entry that is there already may have been edited, and stays."""
        path = self._path(POLICY_FILE)
        entries = read_json(path).fields() if path.exists() else {}
        if name not in entries:
            policies = {key: entry.value for key, entry in entries.items()} | {name: policy}
            files.publish(path, _to_json(policies).encode())


class _Entry:
    """One workload's JSON, and the tensors for its blob."""

    def __init__(
        self, definition: Definition, name: str, blob: str, axes: Mapping[str, int]
    ) -> None:
        self.definition = definition
        self.name = name
        self.blob = blob
        self.sizes = {**axes, **{a: n for a, n in definition.axes.items() if n is not None}}
        self.tensors: dict[str, Tensor] = {}

    def to_json(
        self, inputs: Mapping[str, Value], outputs: Mapping[str, Value] | None
    ) -> dict[str, Any]:
        sources = {"inputs": self._sources("inputs", inputs, self.definition.inputs)}
        if outputs is not None:
            sources["outputs"] = self._sources("outputs", outputs, self.definition.outputs)
        axes = {a: n for a, n in self.sizes.items() if self.definition.axes.get(a) is None}
        return {"uuid": self.name, "axes": axes, **sources}

    def _sources(
        self, side: str, values: Mapping[str, Value], arguments: Mapping[str, Argument]
    ) -> dict[str, Any]:
        given = {key: value for key, value in values.items() if value is not None}
        needed = {key for key, argument in arguments.items() if not argument.optional}
        if not needed <= set(given) <= set(arguments):
            raise self._misfit(f"its {side} are {list(arguments)}, not {list(given)}")
        return {key: self._source(f"{side}.{key}", given[key], arguments[key]) for key in given}

    def _source(self, key: str, value: Value, argument: Argument) -> dict[str, Any]:
        if isinstance(value, Random):
            self._bind(key, value.shape, argument)
            seed = {} if value.seed is None else {"seed": value.seed}
            return {"type": "random", "scale": value.scale, **seed}
        if not isinstance(value, Tensor | Snapshot):
            return {"type": "scalar", "value": value}
        taken = snapshot(value) if isinstance(value, Tensor) else value
        self._bind(key, taken.values.shape, argument)
        if argument.dtype not in (None, taken.values.dtype):
            raise self._misfit(f"{key} is {taken.values.dtype}, not {argument.dtype}")
        self.tensors[key] = taken.values.clone()  # safetensors refuses tensors that share memory.
        source = {"type": "safetensors", "path": f"./{self.blob}", "tensor_key": key}
        if taken.layout == Layout.dense(taken.values.shape):
            return source
        return {**source, "strides": taken.layout.strides, "storage_offset": taken.layout.offset}

    def _bind(self, key: str, shape: Sequence[int], argument: Argument) -> None:
        axes = argument.shape or ()
        if len(axes) != len(shape):
            raise self._misfit(f"{key} has the shape {list(shape)}, not {list(axes)}")
        for axis, size in zip(axes, shape, strict=True):
            if self.sizes.setdefault(axis, size) != size:
                raise self._misfit(f"{key} has {axis} = {size}, not {self.sizes[axis]}")

    def _misfit(self, reason: str) -> FolderError:
        return FolderError(
            f"The workload {self.name} does not fit {self.definition.name}: {reason}."
        )
