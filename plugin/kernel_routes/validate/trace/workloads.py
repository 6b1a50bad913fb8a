"""A workload: its sizes, and where each input's values come from."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from kernel_routes.files import is_lfs_pointer
from kernel_routes.validate.trace.definitions import Argument, Definition, digest, dtype_name
from kernel_routes.validate.trace.documents import FolderError, Node, inside
from kernel_routes.validate.trace.layouts import Layout

Scalar = bool | int | float | str


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str

    def load(self, device: str) -> Tensor:
        with safetensors.safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key)
        return tensor.to(device, copy=True)


@dataclass(frozen=True)
class Generated:
    shape: tuple[int, ...]
    dtype: torch.dtype
    seed: int
    scale: float

    def load(self, device: str) -> Tensor:
        generator = torch.Generator(device).manual_seed(self.seed)
        if self.dtype.is_floating_point:
            values = torch.randn(
                self.shape, dtype=torch.float32, generator=generator, device=device
            )
            return values.mul_(self.scale).to(self.dtype)
        if self.dtype == torch.bool:
            low, high = 0, 1
        else:
            limits = torch.iinfo(self.dtype)
            low, high = max(-1024, limits.min), min(1023, limits.max)
        values = torch.randint(low, high + 1, self.shape, generator=generator, device=device)
        return values.to(self.dtype)


Source = Stored | Generated | Scalar | None


@dataclass(frozen=True)
class Workload:
    uuid: str
    axes: dict[str, int]  # The constants too.
    inputs: dict[str, Source]  # In the definition's order.
    layouts: dict[str, Layout]  # Of the inputs that are not dense.
    recorded: dict[str, Stored]
    document: dict[str, Any]
    sha256: str
    absent: str | None = None  # Which blob was not fetched. It then has no inputs.


class _AbsentBlobError(Exception):
    """Public data sets are often fetched in part."""


def load_inputs(definition: Definition, workload: Workload, device: str) -> dict[str, Any]:
    """Dense tensors, Python scalars and None."""
    values: dict[str, Any] = dict(workload.inputs)
    for name, source in workload.inputs.items():
        if isinstance(source, Stored | Generated):
            tensor = source.load(device)
            values[name] = tensor.item() if definition.inputs[name].shape is None else tensor
    return values


def file_digest(path: Path) -> str:
    state = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(functools.partial(file.read, 2**20), b""):
            state.update(block)
    return state.hexdigest()


def _shape(node: Node, argument: Argument, axes: Mapping[str, int]) -> tuple[int, ...]:
    if missing := [axis for axis in argument.shape or () if axis not in axes]:
        node.fail(f"needs the size of {missing[0]}, which the workload's axes do not give.")
    return argument.sizes(axes)


def _stored(node: Node, argument: Argument, axes: Mapping[str, int], folder: Path) -> Stored:
    relative = node["path"].text()
    key = node["tensor_key"].text()
    try:
        path = inside(folder, relative.replace("\\", "/"))
        if not path.exists():
            raise _AbsentBlobError(f"{relative} is missing")
        if is_lfs_pointer(path):
            raise _AbsentBlobError(f"{relative} is a Git LFS pointer. Run `git lfs pull`.")
        file = safetensors.safe_open(path, "pt")
    except FolderError as error:
        node["path"].fail(str(error))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        node["path"].fail(f"cannot read {relative} as safetensors: {error}")
    with file:
        tensor = file.get_tensor(node["tensor_key"].choice(file.keys()))
    shape = _shape(node, argument, axes)
    if tensor.shape != shape:
        node.fail(f"{relative} holds the shape {list(tensor.shape)}, not {list(shape)}.")
    if argument.dtype is not None and tensor.dtype != argument.dtype:
        node.fail(f"{relative} holds {dtype_name(tensor.dtype)}, not {dtype_name(argument.dtype)}.")
    return Stored(path.absolute(), key)


def _source(
    node: Node, argument: Argument, axes: Mapping[str, int], folder: Path, label: str
) -> Source:
    if node.value is None and argument.optional:
        return None
    given = node.fields()
    # An input that is left out is random, as in flashinfer-bench.
    kind = node["type"].choice(("random", "scalar", "safetensors")) if given else "random"
    if kind == "safetensors":
        return _stored(node, argument, axes, folder)
    if kind == "scalar":
        if argument.shape:
            node["type"].fail("the definition has a tensor here.")
        kinds = Scalar if argument.dtype is None else int | float
        value: Scalar = node["value"].expect(isinstance(node["value"].value, kinds), "a number")
        return value
    if argument.dtype is None:
        node.fail("cannot be random, since its dtype is unknown.")
    seed = given["seed"].count() if "seed" in given else int(digest(label)[:8], 16)
    scale = given["scale"].amount() if "scale" in given else 1.0
    return Generated(_shape(node, argument, axes), argument.dtype, seed, scale)


def _layout(node: Node, argument: Argument, axes: Mapping[str, int]) -> Layout:
    given = node.fields()
    strides = Layout.dense(_shape(node, argument, axes)).strides
    if "strides" in given:
        steps = given["strides"].elements()
        given["strides"].expect(len(steps) == len(strides), f"{len(strides)} strides")
        strides = tuple(step.count() for step in steps)
    return Layout(strides, given["storage_offset"].count() if "storage_offset" in given else 0)


def parse_workload(node: Node, definition: Definition, folder: Path) -> Workload:
    uuid = node["uuid"].text()
    axes = {axis: size for axis, size in definition.axes.items() if size is not None}
    for axis, size in node["axes"].fields().items():
        if axes.setdefault(axis, size.count()) != size.value:
            size.fail(f"is {axes[axis]} in the definition.")
    given = node["inputs"].fields(definition.inputs)
    try:
        inputs = {
            name: _source(node["inputs"][name], argument, axes, folder, f"{uuid}/{name}")
            for name, argument in definition.inputs.items()
        }
        recorded = {
            name: _stored(item, definition.outputs[name], axes, folder)
            for name, item in node["outputs"].fields(definition.outputs).items()
        }
    except _AbsentBlobError as error:
        return Workload(uuid, axes, {}, {}, {}, node.value, digest([node.value]), str(error))
    layouts = {
        name: _layout(item, definition.inputs[name], axes)
        for name, item in given.items()
        if {"strides", "storage_offset"} & set(item.fields())
    }
    blobs = {s.path: None for s in (*inputs.values(), *recorded.values()) if isinstance(s, Stored)}
    sha256 = digest([node.value, *map(file_digest, blobs)])
    return Workload(uuid, axes, inputs, layouts, recorded, node.value, sha256)
