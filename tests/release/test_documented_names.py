"""The names, routes and variables that any release's manual has shown are still there."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from kernel_routes import envs, selection

DOCUMENTED = json.loads(Path(__file__).with_name("documented.json").read_text())


def test_every_name_takes_the_parameters_that_it_took():
    pytest.importorskip("torch")
    for path, parameters in DOCUMENTED["names"].items():
        module, name = path.split(":")
        found = getattr(importlib.import_module(module), name)
        if parameters is not None:
            now = list(inspect.signature(found).parameters.values())
            assert [p.name for p in now[: len(parameters)]] == parameters, path
            assert all(p.default is not p.empty for p in now[len(parameters) :]), path


def test_the_routes_and_variables_remain():
    assert set(DOCUMENTED["routes"]) <= {route.name for route in selection.ROUTES}
    assert set(DOCUMENTED["variables"]) <= {variable.name for variable in envs.REGISTRY}
