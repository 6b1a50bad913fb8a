"""Runs lm-eval in a process that has no API key, and answers its prompts from here."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from kernel_routes import envs
from kernel_routes.compare.scores import TaskRun
from kernel_routes.compare.sending import send_all
from kernel_routes.compare.server import Server
from kernel_routes.errors import ConfigError, KernelRoutesError


class Tasks:
    def __init__(self, names: Sequence[str], limit: int | None, allow_code: bool) -> None:
        if importlib.util.find_spec("lm_eval") is None:
            raise ConfigError('--tasks needs lm-eval: pip install "kernel-routes[eval]".')
        variables = envs.without_api_keys()
        variables["HF_ALLOW_CODE_EVAL"] = str(int(allow_code))
        request = json.dumps({"names": names, "limit": limit, "allow_code": allow_code})
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "kernel_routes.compare.task_worker", request],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    def _receive(self) -> dict[str, Any]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            ending = " ".join(self._log.read()[-300:].split())
            raise KernelRoutesError(f"lm-eval stopped with status {self._process.wait()}. {ending}")
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise KernelRoutesError(message["error"])
        return message

    def _exchange(self, message: object) -> dict[str, Any]:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Its last words say more.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        return self._receive()

    def wait_until_loaded(self) -> None:
        self._receive()

    def run(self, server: Server, concurrency: int, label: str) -> TaskRun:
        message = self._exchange("run")
        while "requests" in message:
            texts = dict(
                send_all(lambda each: server.text(*each), message["requests"], concurrency, label)
            )
            message = self._exchange([texts[index] for index in sorted(texts)])
        scores: TaskRun = message["scores"]
        return scores

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()
