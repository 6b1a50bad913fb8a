"""Runs code once a module has been imported, without importing it.

Importing an engine's layers can initialise CUDA, which a process that will fork must not do.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_waiting: dict[str, list[Callable[[], None]]] = {}


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            for callback in _waiting.get(name, ()):
                callback()

        vars(spec.loader)["exec_module"] = execute_and_call
        return spec


_FINDER = _Finder()


def call(module: str, callback: Callable[[], None]) -> None:
    if module in sys.modules:
        callback()
        return
    _waiting.setdefault(module, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def exists(module: str) -> bool:
    """Unlike importlib's find_spec, this imports none of the module's parents."""
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    if spec is None or not rest:
        return spec is not None
    paths = [Path(root, *rest) for root in spec.submodule_search_locations or ()]
    return any(path.is_dir() or path.with_suffix(".py").is_file() for path in paths)
