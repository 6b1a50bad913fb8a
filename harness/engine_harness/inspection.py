"""Audits, records and loads plugins in a process that has the slow imports behind it."""

import contextlib
import importlib
import io
import json
import os
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

from torch import Tensor

from engine_harness.layers.qsa import model as qsa
from kernel_routes import cli, selection

_LOADERS = {
    "vllm": ("vllm.plugins", "plugins_loaded", "load_general_plugins"),
    "sglang": ("sglang.srt.plugins", "_plugins_loaded", "load_plugins"),
}


def audit(new_parameters: Mapping[str, str]) -> tuple[int, dict[str, Any]]:
    """The status and the JSON, while these targets take other parameters, as after an upgrade."""
    with contextlib.ExitStack() as stack:
        for target, parameters in new_parameters.items():
            stack.enter_context(mock.patch(target, eval(f"lambda {parameters}: None")))
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        status = cli.main(["audit", "--json"])
    return status, json.loads(printed.getvalue())


def audit_frameworks(new_parameters: Mapping[str, str]) -> tuple[int, dict[str, Any]]:
    """The same without the engines, whose imports are slow."""
    with mock.patch.object(selection, "ENGINES", ()):
        return audit(new_parameters)


def refusal(engine: str, variables: Mapping[str, str]) -> str:
    """What escapes the engine's own plugin loader under these variables, and so stops a start."""
    module, guard, loader = _LOADERS[engine]
    plugins = importlib.import_module(module)
    with mock.patch.dict(os.environ, variables), mock.patch.object(plugins, guard, False):
        try:
            getattr(plugins, loader)()
        except (Exception, SystemExit) as error:
            return str(error)
    return ""


def record(engine: str, folder: str, linear: Callable[[Tensor], Any], x: Tensor) -> None:
    """Loads the plugin as the engine does, then runs a linear layer twice and a QSA indexer."""
    with mock.patch.dict(os.environ, KERNEL_ROUTES="exact-topk", KERNEL_ROUTES_RECORD=folder):
        importlib.import_module(f"kernel_routes.engines.{engine}").register()
        for _ in range(2):
            linear(x)
        qsa.run(engine, "exact-topk", 512)
