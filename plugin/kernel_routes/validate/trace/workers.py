"""Worker processes, which may crash or hang. Imports no torch, so that the server starts early.

They are forked from a server that has imported torch and never touched CUDA.
"""

import collections
import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from kernel_routes.validate.trace.outcomes import Fault, describe

Job = Callable[[], Iterator[Any]]  # Picklable. Yields anything but None or a Fault.

_LOG_BYTES = 4000


def start_server() -> None:
    multiprocessing.set_forkserver_preload(["torch", "kernel_routes.validate.trace.jobs"])
    multiprocessing.forkserver.ensure_running()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, log: Path) -> None:
    os.setsid()  # So that compilers and other children can be ended with it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable(2, all_threads=False)
    while True:
        ending = None
        try:
            job = connection.recv()
            for step in job():
                sys.stdout.flush()
                connection.send(step)
        except Exception as error:
            traceback.print_exc()
            ending = Fault("error", describe(error))
        connection.send(ending)


class Worker:
    """Runs jobs, one after another, in one process. That starts with the first job."""

    def __init__(self, log: Path) -> None:
        self.steps: list[Any] = []  # What the latest job has yielded.
        self.fault: Fault | None = None  # Why it ended early.
        self._log = log
        self._process: BaseProcess | None = None
        self._last_message_at = 0.0

    def start(self, job: Job) -> None:
        self.steps = []
        self.fault = None
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("forkserver")
            process = context.Process(target=_serve, args=(theirs, self._log))
            process.start()
            self._process = process
            theirs.close()
        with contextlib.suppress(ConnectionError):  # It died while idle, as poll() will find.
            self._connection.send(job)
        self._last_message_at = time.monotonic()

    def handles(self) -> list[Any]:
        return [self._connection, self._process.sentinel] if self._process else []

    def poll(self, timeout: float) -> bool:
        """Takes what has arrived, and says whether the job is over."""
        assert self._process is not None
        ended = self._process.exitcode is not None
        try:
            while self._connection.poll():
                step = self._connection.recv()
                self._last_message_at = time.monotonic()
                if step is None or isinstance(step, Fault):
                    self.fault = step
                    return True
                self.steps.append(step)
        except (EOFError, OSError):
            self._process.join(5)
            ended = True
        if ended:
            code = self._process.exitcode or 0
            how = f"was killed: {signal.strsignal(-code)}" if code < 0 else f"exited with {code}"
            self.fault = Fault("crash", f"the process {how}")
        elif time.monotonic() - self._last_message_at > timeout:
            self.fault = Fault("timeout", f"no result in {timeout:g} s")
        else:
            return False
        self.close()
        return True

    def log_tail(self) -> str:
        if not self._log.exists():
            return ""
        with self._log.open("rb") as file:
            file.seek(max(self._log.stat().st_size - _LOG_BYTES, 0))
            return file.read().decode(errors="replace")

    def kill(self) -> None:
        if self._process is not None and self._process.pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # In case it has no group yet.

    def close(self) -> None:
        if self._process is not None:
            self.kill()
            self._process.join(30)
            self._connection.close()
            self._process = None


def close_all(workers: Iterable[Worker]) -> None:
    workers = list(workers)
    for worker in workers:  # First, so that they release the GPU side by side.
        worker.kill()
    for worker in workers:
        worker.close()


def run_jobs(jobs: dict[Worker, Job], at_once: int, timeout: float) -> Iterator[Worker]:
    """Yields each worker as its job ends. `timeout` is for each step of a job."""
    waiting = collections.deque(jobs)
    running: list[Worker] = []
    while waiting or running:
        while waiting and len(running) < at_once:
            worker = waiting.popleft()
            running.append(worker)
            worker.start(jobs[worker])
        multiprocessing.connection.wait([h for worker in running for h in worker.handles()], 0.2)
        for worker in [worker for worker in running if worker.poll(timeout)]:
            running.remove(worker)
            yield worker
