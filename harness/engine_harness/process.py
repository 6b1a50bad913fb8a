"""An engine in a process of its own, since a failing SGLang worker kills its parent."""

import contextlib
import importlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from engine_harness import settings

_ROOT = Path(__file__).resolve().parents[2]
_TIMEOUT_SECONDS = 600


class EngineStoppedError(RuntimeError):
    pass


def other_release(engine: str) -> str | None:
    """TEST_VLLM=0.26.0, say, puts .venvs/vllm-0.26.0 in place of the pinned engine."""
    return os.environ.get(f"TEST_{engine.upper()}") or None


def find_python(engine: str) -> Path | None:
    """This interpreter if it has the engine, or else the environment that `make` builds."""
    release = other_release(engine)
    if release is None and importlib.util.find_spec(engine):
        return Path(sys.executable)
    folder = _ROOT / ".venvs" / (f"{engine}-{release}" if release else engine)
    return folder / "bin" / "python" if (folder / "ready").exists() else None


def stop_group(process: subprocess.Popen[Any], grace_seconds: float = 10) -> None:
    """Ends a process that was started in a new session, and its workers."""
    for ending, seconds in ((signal.SIGTERM, grace_seconds), (signal.SIGKILL, 10)):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, ending)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)


class EngineProcess:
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
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        self._log_path = scratch / "log"
        environment = settings.environment(engine, scratch, gpu=gpu)
        environment |= {"HARNESS_REPORTS": str(scratch), **variables}
        ours, theirs = socket.socketpair()
        with theirs, self._log_path.open("w") as log:
            self._process = subprocess.Popen(
                [
                    str(find_python(engine)),
                    "-m",
                    __name__,
                    f"layers.{layers}.{engine}" if layers else f"{engine}_driver",
                    str(theirs.fileno()),
                ],
                env=environment,
                cwd=scratch,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._connection.send((str(model), dict(arguments)))

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(EOFError, OSError):
            self._connection.send((method, args, kwargs))
            for _ in range(_TIMEOUT_SECONDS):
                if self._connection.poll(1):
                    return self._connection.recv()
                if not self.is_running:
                    break
        raise EngineStoppedError(f"No answer to {method}. The log ends:\n{self.log[-6000:]}")

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        stop_group(self._process, grace_seconds=2)
        self._connection.close()
        self._scratch.cleanup()


def _serve(module: str, connection: Connection) -> None:
    model, arguments = connection.recv()
    driver = importlib.import_module(f"engine_harness.{module}").Driver(model, arguments)
    while True:
        method, args, kwargs = connection.recv()
        connection.send(getattr(driver, method)(*args, **kwargs))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
