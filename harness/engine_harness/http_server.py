"""An engine's own OpenAI-compatible server, on loopback."""

import json
import socket
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine_harness import settings
from engine_harness.launch import ForkServer, Launch

_START_SECONDS = 900
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LAUNCHERS = {
    "vllm": ["vllm.entrypoints.cli.main", "serve"],
    "sglang": ["sglang.launch_server", "--skip-server-warmup", "--model-path"],
}


def _flags(arguments: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in arguments.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            values = value if isinstance(value, list) else [value]
            flags += [json.dumps(item) if isinstance(item, dict) else str(item) for item in values]
    return flags


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class HttpServer(Launch):
    """Starts at once, so that several can load together. Call `wait` before the first request."""

    def __init__(
        self,
        engine: str,
        model: str | Path,
        routes: str,
        *,
        gpu: bool,
        forks: ForkServer | None = None,
        is_small: bool = True,
        variables: Mapping[str, str] | None = None,
        **arguments: Any,
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._headers = {"Content-Type": "application/json"}
        if key := arguments.get("api_key"):
            self._headers["Authorization"] = f"Bearer {key}"
        small = settings.small_server(engine, gpu=gpu) if is_small else {}
        arguments = {"host": "127.0.0.1", "port": port} | small | arguments
        command = [*_LAUNCHERS[engine], str(model), *_flags(arguments)]
        variables = {"KERNEL_ROUTES": routes, **(variables or {})}
        super().__init__(engine, command, variables, gpu=gpu, forks=forks)

    def wait(self) -> None:
        request = urllib.request.Request(f"{self.url}/v1/models", headers=self._headers)
        deadline = time.monotonic() + _START_SECONDS
        while self.is_running and time.monotonic() < deadline:
            try:
                _LOOPBACK.open(request, timeout=5).close()
                return
            except OSError:
                time.sleep(0.25)
        raise self.stopped("The server did not start.")

    def metrics(self) -> list[str]:
        """The plugin's samples on the engine's /metrics."""
        request = urllib.request.Request(f"{self.url}/metrics", headers=self._headers)
        with _LOOPBACK.open(request, timeout=60) as reply:
            lines = reply.read().decode().splitlines()
        return [line for line in lines if line.startswith("kernel_routes_")]

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), self._headers)
        try:
            with _LOOPBACK.open(request, timeout=300) as reply:
                return json.load(reply)
        except OSError as error:
            raise self.stopped(f"The request failed: {error}.") from error
