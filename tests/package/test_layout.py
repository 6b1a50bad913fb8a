"""The layout that docs/architecture.md describes."""

import inspect

import pytest

from kernel_routes.selection import ENGINES, ROUTES
from support import imports

LEVELS = [
    "__main__",
    "cli",
    "tools",
    "trl verl",
    "routes transformers",
    "layers",
    "engines autotune validate compare planning",
    "models",
    "weights ops selection",
    "kernels comm",
    "formats cuda",
    "gpus tiles envs errors files host_memory packages text __init__ __version__",
]
LEVEL = {name: i for i, names in enumerate(LEVELS) for name in names.split()}


ROUTE_FOLDERS = sorted({route.module for route in ROUTES})


def part_of(module):
    parts = module.split(".")
    return parts[1] if len(parts) > 1 else "__init__"


def is_under(module, *folders):
    return any(f"{module}.".startswith(f"kernel_routes.{folder}.") for folder in folders)


def chains_into(folders, roots):
    """For each import that enters one of the folders, how `roots` reach it."""
    chains = imports.reachable(roots).values()
    entering = [chain for chain in chains if is_under(chain[-1], *folders)]
    return [" -> ".join(chain) for chain in entering if not is_under(chain[-2], *folders)]


@pytest.mark.parametrize(
    "source",
    [
        "import kernel_routes.validate.tensors",
        "import os, kernel_routes.validate.tensors as t",
        "from kernel_routes.validate import tensors",
        "from kernel_routes.validate.tensors import same_bits",
        "from kernel_routes.validate.tensors import *",
        "from ..validate import tensors",
        "def f():\n    from ..validate.tensors import same_bits",
        "importlib.import_module('kernel_routes.validate.tensors')",
        "Hook('kernel_routes.validate.tensors:same_bits', wrapper)",
    ],
)
def test_every_form_of_import_is_seen(source):
    found = imports.imported_by(source, "kernel_routes.engines")
    assert found == {"kernel_routes.validate.tensors"}


def test_a_module_that_the_route_table_loads_is_seen():
    found = imports.imported_by("route.load('check')", "kernel_routes.engines")
    assert "kernel_routes.routes.gather.check" in found


def test_only_known_modules_import_by_a_computed_name():
    """The tests below cannot follow these, so each must be known to keep the rules."""
    found = {
        name.removeprefix("kernel_routes.")
        for name, path in imports.MODULES.items()
        if imports.computes_an_import(path.read_text())
    }
    assert found <= {
        "selection",  # A route's module, which the tests below start from.
        "engines.registration",  # An engine's lifecycle, and the recorder if it is on.
        "models",  # Each family's spec. The tests below start from those too.
        "engines.hooks",  # An engine's own modules.
        "layers.attention.flash",  # The same.
        "validate.trace.loading",  # A Trace folder's solutions.
    }
    assert "selection" in found


def test_imports_point_one_way():
    upward = {
        (module, imported)
        for module, its_imports in imports.IMPORTS.items()
        for imported in its_imports
        if LEVEL[part_of(imported)] < LEVEL[part_of(module)]
    }
    assert upward == set()


@pytest.mark.parametrize("folder", ROUTE_FOLDERS)
def test_no_route_imports_another(folder):
    own = [module for module in imports.MODULES if is_under(module, f"routes.{folder}")]
    others = [f"routes.{other}" for other in ROUTE_FOLDERS if other != folder]
    assert own
    assert chains_into(others, own) == []


def test_the_engines_hooks_and_the_families_import_neither_validate_nor_compare():
    roots = [module for module in imports.MODULES if is_under(module, "engines", "models")]
    assert chains_into(["validate", "compare"], roots) == []


@pytest.mark.parametrize("folder", ROUTE_FOLDERS)
def test_a_routes_hooks_import_neither_validate_nor_compare(folder):
    roots = [f"kernel_routes.routes.{folder}.{engine}" for engine in ENGINES]
    assert chains_into(["validate", "compare"], roots) == []


@pytest.mark.parametrize("engine", ENGINES)
def test_recording_does_import_validate(engine):
    assert chains_into(["validate"], [f"kernel_routes.tools.recording.{engine}"])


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
