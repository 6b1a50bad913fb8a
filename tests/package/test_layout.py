"""The layout that docs/architecture.md describes."""

import ast
import inspect
from pathlib import Path

import pytest

import kernel_routes
from kernel_routes.selection import ENGINES, ROUTES

ROOT = Path(kernel_routes.__file__).parent
LEVELS = [
    "__main__",
    "cli",
    "tools",
    "routes transformers",
    "layers",
    "engines autotune validate compare planning",
    "models",
    "weights ops selection",
    "kernels comm",
    "formats cuda",
    "gpus tiles envs errors files packages text __init__ __version__",
]
LEVEL = {name: i for i, names in enumerate(LEVELS) for name in names.split()}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kernel_routes"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_imports_point_one_way():
    upward = {
        (str(path.relative_to(ROOT)), part)
        for path in ROOT.rglob("*.py")
        for part in parts_imported_by(path)
        if LEVEL[part] < LEVEL[path.relative_to(ROOT).parts[0].removesuffix(".py")]
    }
    assert upward == set()


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_a_routes_folder_holds_its_hooks_and_its_check(route):
    pytest.importorskip("torch")
    for module in map(route.load, ENGINES):
        assert module.HOOKS
        assert list(inspect.signature(module.attach).parameters) == ["route", "loaded"]
    if not route.builds_on:
        assert {"check", "bench"} <= vars(route.load("check")).keys()
    if not route.is_model_specific:
        assert {"estimate", "preload"} <= vars(route.load("plan")).keys()
