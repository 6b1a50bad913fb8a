"""Serves a small model from real vLLM with packed-linear on, asks it one question, and stops."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch

from engine_harness import settings
from engine_harness.process import stop_group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
_START_SECONDS = 900
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _flags(arguments: dict[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value)}")
        for name, value in arguments.items()
    ]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _comes_up(server: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            _LOOPBACK.open(f"{url}/health", timeout=5).close()
            return True
        except OSError:
            time.sleep(1)
    return False


def _ask(url: str) -> str:
    messages = [{"role": "user", "content": QUESTION}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 16, "temperature": 0}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with _LOOPBACK.open(request, timeout=300) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def _last_report(log: str) -> str:
    """vLLM puts the logger's file name before each line of a message."""
    lines = re.findall(r"\[session\.py:\d+\] (.*)", log)
    starts = [i for i, line in enumerate(lines) if line.startswith("kernel-routes ")]
    if not starts:
        raise SystemExit(f"The server logged no route report. Its log ends:\n{log[-4000:]}")
    return "\n".join(lines[starts[-1] :])


def main() -> None:
    gpu, port = torch.cuda.is_available(), _free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += _flags(settings.small_server("vllm", gpu=gpu))
    print(f"Starting vLLM on the {'GPU' if gpu else 'CPU'} at {url}; this takes a minute or two.")
    with tempfile.TemporaryDirectory() as scratch:
        environment = settings.environment("vllm", Path(scratch), gpu=gpu)
        environment["KERNEL_ROUTES"] = "packed-linear"
        log = Path(scratch, "log")
        with log.open("w") as output:
            server = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            if not _comes_up(server, url):
                raise SystemExit(f"vLLM did not start. Its log ends:\n{log.read_text()[-6000:]}")
            print(f"\n> {QUESTION}\n{_ask(url)}\n\n{_last_report(log.read_text())}\n")
        except OSError as error:
            ending = log.read_text()[-6000:]
            raise SystemExit(f"The request failed: {error}. The log ends:\n{ending}") from error
        finally:
            stop_group(server)
    print("The server has stopped.")


if __name__ == "__main__":
    main()
