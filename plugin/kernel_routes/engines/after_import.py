"""Runs code once a module has been imported, without importing it.

Importing an engine's layers can initialise CUDA, which a process that will fork must not do.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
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
