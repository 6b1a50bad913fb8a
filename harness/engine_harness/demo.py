"""Serves a small model from real vLLM with packed-linear on, asks it one question, and stops."""

import re

import torch

from engine_harness import trained_model
from engine_harness.http_server import HttpServer
from engine_harness.launch import EngineStoppedError

ROUTE = "packed-linear"
QUESTION = "What is the capital of France?"


def _ask(server: HttpServer) -> str:
    messages = [{"role": "user", "content": QUESTION}]
    body = {"model": trained_model.NAME, "messages": messages, "max_tokens": 16, "temperature": 0}
    return server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def _last_report(log: str) -> str:
    """vLLM puts the logger's file name before each line of a message."""
    lines = re.findall(r"\[reporter\.py:\d+\] (.*)", log)
    starts = [i for i, line in enumerate(lines) if line.startswith("kernel-routes ")]
    if not starts:
        raise SystemExit(f"The server logged no route report. Its log ends:\n{log[-4000:]}")
    return "\n".join(lines[starts[-1] :])


def main() -> None:
    gpu = torch.cuda.is_available()
    model = trained_model.download()
    with HttpServer("vllm", model, ROUTE, gpu=gpu, served_model_name=trained_model.NAME) as server:
        device = "GPU" if gpu else "CPU"
        print(f"Starting vLLM on the {device} at {server.url}; this takes a minute or two.")
        try:
            server.wait()
            print(f"\n> {QUESTION}\n{_ask(server)}\n\n{_last_report(server.log)}\n")
            samples = [line for line in server.metrics() if ROUTE in line]
            print("From its /metrics:", *samples, "", sep="\n")
        except EngineStoppedError as error:
            raise SystemExit(str(error)) from error
    print("The server has stopped.")


if __name__ == "__main__":
    main()
