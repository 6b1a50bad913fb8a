"""Runs a module in an engine's environment: in a new interpreter, or forked from a warm one."""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Self

from engine_harness import settings

_ROOT = Path(__file__).resolve().parents[2]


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


class Launch:
    """`python -m COMMAND`, with a scratch folder, a log and a process group of its own."""

    def __init__(
        self,
        engine: str,
        command: Sequence[str],
        variables: Mapping[str, str],
        *,
        gpu: bool,
        forks: "ForkServer | None" = None,
        stdin: socket.socket | None = None,
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        self._log_path = scratch / "log"
        environment = settings.environment(engine, scratch, gpu=gpu) | dict(variables)
        self._child = None
        with self._log_path.open("w") as log, open(os.devnull) as nothing:
            streams = (stdin or nothing).fileno(), log.fileno()
            if forks:
                self._pid = forks.fork(command, environment, scratch, streams)
                return
            self._child = subprocess.Popen(
                [str(find_python(engine)), "-m", *command],
                env=environment,
                cwd=scratch,
                stdin=streams[0],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._pid = self._child.pid

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None if self._child else Path(f"/proc/{self._pid}").exists()

    def _wait_for_the_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.is_running and time.monotonic() < deadline:
            time.sleep(0.02)

    def stopped(self, what_happened: str) -> EngineStoppedError:
        self._wait_for_the_end(2)  # A process closes its connections before it says why.
        return EngineStoppedError(f"{what_happened} The log ends:\n{self.log[-6000:]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for ending, seconds in ((signal.SIGTERM, 2), (signal.SIGKILL, 10)):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, ending)
            self._wait_for_the_end(seconds)
        self._scratch.cleanup()


class ConnectedLaunch(Launch):
    """One whose module calls `connect`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            super().__init__(*args, **kwargs, stdin=theirs)
        self._connection = Connection(ours.detach())

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._connection.close()


def connect() -> Connection:
    """The other end of a ConnectedLaunch. It arrives as stdin, which workers must not inherit."""
    connection = Connection(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return connection


class ForkServer(ConnectedLaunch):
    """See fork_server.py."""

    def __init__(self, engine: str) -> None:
        super().__init__(engine, ["engine_harness.fork_server", engine], {}, gpu=False)

    def fork(
        self,
        command: Sequence[str],
        environment: dict[str, str],
        folder: Path,
        streams: tuple[int, int],
    ) -> int:
        """The id of the new process."""
        try:
            self._connection.send((list(command), environment, folder))
            for stream in streams:
                send_handle(self._connection, stream, self._pid)
            return self._connection.recv()
        except (EOFError, OSError) as error:
            raise self.stopped("The fork server has ended.") from error
