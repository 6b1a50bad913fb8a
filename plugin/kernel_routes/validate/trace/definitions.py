"""A definition, in flashinfer-bench's dialect or in that of FlashInfer's fi_trace dumps."""

import ast
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from kernel_routes.validate.trace.documents import Node, files_under, read_json

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
if "float4_e2m1fn_x2" in DTYPES:
    DTYPES["float4_e2m1"] = DTYPES["float4_e2m1fn_x2"]
_NO_DTYPE = ("unknown", "string", "str", "dtype", "device")  # fi_trace's.


@dataclass(frozen=True)
class Argument:
    shape: tuple[str, ...] | None  # The names of its axes. None for a Python scalar.
    dtype: torch.dtype | None  # None for text, and where fi_trace did not see one.
    optional: bool = False

    def sizes(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(axes[axis] for axis in self.shape or ())


@dataclass(frozen=True)
class Definition:
    name: str
    op_type: str
    axes: dict[str, int | None]  # None where each workload gives the size.
    inputs: dict[str, Argument]
    outputs: dict[str, Argument]
    in_place: tuple[str, ...]  # The inputs that an fi_trace definition also names as outputs.
    constraints: tuple[str, ...]
    reference: str | None
    reference_name: str
    sha256: str


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("e2m1fn_x2", "e2m1")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _axis(node: Node, may_be_dump: bool) -> int | None:
    is_const = node["type"].choice(("const", "var")) == "const"
    # fi_trace leaves out the value of a constant that the traced call did not show.
    is_unseen = may_be_dump and node["value"].value is None
    return node["value"].count() if is_const and not is_unseen else None


def _argument(node: Node, axes: Mapping[str, object]) -> Argument:
    shape = tuple(axis.choice(axes) for axis in node["shape"].elements())
    if "shape" not in node.value:
        node["shape"].expect(False, "a list of axes, or null for a scalar")
    return Argument(
        None if node["shape"].value is None else shape,
        DTYPES.get(node["dtype"].choice([*DTYPES, *_NO_DTYPE])),
        node["optional"].flag(False),
    )


def _reference_name(node: Node) -> str:
    try:
        body = ast.parse(node.text()).body
    except (SyntaxError, ValueError) as error:
        node.fail(f"is not Python: {error}")
    names = [statement.name for statement in body if isinstance(statement, ast.FunctionDef)]
    if "run" in names:
        return "run"
    # fi_trace keeps the function's own name, and puts its helpers first.
    if not names or not ("ref" in names[-1] or names[-1].startswith("_")):
        node.fail("defines no function called run.")
    return names[-1]


def _undeclared_axes(node: Node) -> dict[str, int | None]:
    """fi_trace's shapes may hold a size such as "1", or an axis that stands nowhere else."""
    arguments = [*node["inputs"].fields().values(), *node["outputs"].fields().values()]
    names = [axis.text() for argument in arguments for axis in argument["shape"].elements()]
    return {name: int(name) if name.isdecimal() else None for name in names}


def parse_definition(node: Node) -> Definition:
    may_be_dump = any(tag.text().startswith("fi_api:") for tag in node["tags"].elements())
    axes = {name: _axis(axis, may_be_dump) for name, axis in node["axes"].fields().items()}
    if may_be_dump:
        axes = _undeclared_axes(node) | axes
    inputs = {name: _argument(item, axes) for name, item in node["inputs"].fields().items()}
    outputs = node["outputs"].fields()
    node["outputs"].expect(bool(outputs) or may_be_dump, "at least one output")
    targets = {*outputs, *(str(item["param"].value) for item in outputs.values())}
    reference = node["reference"]
    return Definition(
        name=node["name"].text(),
        op_type=node["op_type"].text(),
        axes=axes,
        inputs=inputs,
        outputs={name: _argument(item, axes) for name, item in outputs.items()},
        in_place=tuple(name for name in inputs if name in targets),
        constraints=tuple(item.text() for item in node["constraints"].elements()),
        reference=reference.value if outputs else None,
        reference_name="run" if reference.value is None else _reference_name(reference),
        sha256=digest(node.value),
    )


def read_definitions(folder: Path) -> dict[str, Definition]:
    definitions: dict[str, Definition] = {}
    files: dict[str, Path] = {}
    for path in files_under(folder, "definitions", ".json"):
        node = read_json(path)
        definition = parse_definition(node)
        if files.setdefault(definition.name, path) != path:
            node["name"].fail(f"{files[definition.name]} has the same name.")
        definitions[definition.name] = definition
    return definitions
