"""An engine in a process of its own, since a failing SGLang worker kills its parent."""

import contextlib
import functools
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine_harness.launch import ConnectedLaunch, ForkServer, connect

_TIMEOUT_SECONDS = 600


class EngineProcess(ConnectedLaunch):
    """Starts at once. `call` runs a method of the engine's driver, once the engine is up.

    With `layers`, the driver is the one in that folder of layers/, and no server starts.
    """

    def __init__(
        self,
        engine: str,
        model: str | Path,
        arguments: Mapping[str, Any],
        variables: Mapping[str, str],
        *,
        gpu: bool,
        layers: str | None = None,
        forks: ForkServer | None = None,
    ) -> None:
        variables = {"HARNESS_REPORTS": ".", **variables}
        super().__init__(engine, [__name__], variables, gpu=gpu, forks=forks)
        driver = f"layers.{layers}.{engine}" if layers else f"{engine}_driver"
        self._connection.send((driver, str(model), dict(arguments)))

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(EOFError, OSError):
            self._connection.send((method, args, kwargs))
            for _ in range(_TIMEOUT_SECONDS):
                if self._connection.poll(1):
                    return self._connection.recv()
                if not self.is_running:
                    break
        raise self.stopped(f"No answer to {method}.")


def _error_of(driver: Any, method: str, *args: Any) -> str:
    try:
        getattr(driver, method)(*args)
    except Exception as error:
        return str(error)
    return ""


def _serve() -> None:
    connection = connect()
    module, model, arguments = connection.recv()
    driver = importlib.import_module(f"engine_harness.{module}").Driver(model, arguments)
    driver.error_of = functools.partial(_error_of, driver)
    while True:
        method, args, kwargs = connection.recv()
        connection.send(getattr(driver, method)(*args, **kwargs))


if __name__ == "__main__":
    _serve()
