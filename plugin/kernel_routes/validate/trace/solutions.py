"""A solution, and whether it can run here."""

import importlib.metadata
import importlib.util
import re
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath

from kernel_routes import packages
from kernel_routes.validate.trace.definitions import digest
from kernel_routes.validate.trace.documents import Node
from kernel_routes.validate.trace.outcomes import Fault

# The languages that need no build, and the package that each needs.
_INTERPRETED = {"python": (), "triton": ("triton",), "tilelang": ("tilelang",)}


@dataclass(frozen=True)
class Solution:
    name: str
    definition: str
    language: str
    hardware: tuple[str, ...]
    dependencies: tuple[str, ...]
    entry_point: str
    prepare: str | None
    destination_passing: bool
    sources: dict[str, str]
    sha256: str

    @property
    def packages(self) -> list[str]:
        """Its dependencies, without their version bounds."""
        listed = (*_INTERPRETED.get(self.language, ()), *self.dependencies)
        return [re.split(r"[^\w.-]", item.strip())[0] or item for item in listed]


def _entry(node: Node, sources: dict[str, str]) -> str:
    path, _, function = node.text().partition("::")
    node.expect(bool(function) and "::" not in function, "FILE::FUNCTION")
    if str(PurePosixPath(path)) not in sources:
        node.fail(f"{path} is not among the sources.")
    return node.text()


def parse_solution(node: Node) -> Solution:
    sources: dict[str, str] = {}
    for source in node["sources"].elements():
        as_windows = PureWindowsPath(source["path"].text())  # Which knows both kinds of slash.
        if as_windows.anchor or ".." in as_windows.parts:
            source["path"].fail("leads out of the solution's folder.")
        path = str(PurePosixPath(source["path"].text()))
        if path in sources:
            source["path"].fail("is given twice.")
        content = source["content"]
        sources[path] = content.expect(isinstance(content.value, str), "text")
    spec = node["spec"]
    hardware = tuple(item.text() for item in spec["target_hardware"].elements())
    spec["target_hardware"].expect(bool(hardware), 'a list such as ["cuda"]')
    return Solution(
        name=node["name"].text(),
        definition=node["definition"].text(),
        language=spec["language"].choice((*_INTERPRETED, "cuda", "cpp")),
        hardware=hardware,
        dependencies=tuple(item.text() for item in spec["dependencies"].elements()),
        entry_point=_entry(spec["entry_point"], sources),
        prepare=None if spec["prepare"].value is None else _entry(spec["prepare"], sources),
        destination_passing=spec["destination_passing_style"].flag(True),
        sources=sources,
        sha256=digest(node.value),
    )


def _suits(target: str, arch: str) -> bool:
    target = target.strip().lower()
    if "cpu" in (target, arch):
        return target == arch
    wanted = re.fullmatch(r"sm_?(\d+)[af]?(\+?)", target)
    if wanted is None:
        return True
    number = int(arch.removeprefix("sm_")) if arch.startswith("sm_") else 0
    return number >= int(wanted[1]) if wanted[2] else number == int(wanted[1])


def _is_installed(name: str) -> bool:
    # Only the top package is looked for, since finding a submodule would import its parent.
    top = name.partition(".")[0]
    return bool(top and importlib.util.find_spec(top)) or packages.version(name) is not None


def unsupported_reason(solution: Solution, arch: str) -> Fault | None:
    if solution.language not in _INTERPRETED:
        return Fault("language", f"{solution.language} solutions are not built")
    if not any(_suits(target, arch) for target in solution.hardware):
        return Fault("hardware", f"needs {' or '.join(solution.hardware)}")
    if missing := [name for name in solution.packages if not _is_installed(name)]:
        return Fault("missing_dependency", f"needs {', '.join(missing)}")
    return None
