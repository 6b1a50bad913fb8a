"""Imports an engine once, and forks each of its launches. For the CPU: CUDA cannot be forked.

A launch is three to five processes, and each would spend ten seconds on the same imports. No plugin
is loaded before the fork, so each launch reads its own variables and installs its own hooks.
"""

import gc
import importlib
import multiprocessing.context
import os
import runpy
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch

from engine_harness.launch import connect

# No model that a route hooks: the plugin tells from those imports which model is served.
_IMPORTS = {
    "vllm": (
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        "vllm.v1.executor.multiproc_executor",
        "vllm.v1.worker.cpu_worker",
        "vllm.v1.attention.backends.cpu_attn",
        "vllm.model_executor.models.transformers",
    ),
    "sglang": (
        "sglang.srt.entrypoints.engine",
        "sglang.srt.managers.scheduler",
        "sglang.srt.model_executor.model_runner",
    ),
}
_IMPORTS["trl"] = (*_IMPORTS["vllm"], "trl.trainer.grpo_trainer")


def _import_engine(engine: str) -> None:
    for module in _IMPORTS[engine]:
        importlib.import_module(module)
    if "kernel_routes.engines" in sys.modules:
        raise RuntimeError("An import loaded the plugin, which the launches would then skip.")
    # Both engines insist on spawning their workers.
    contexts = multiprocessing.context
    contexts.SpawnProcess._Popen = staticmethod(contexts.ForkProcess._Popen)
    if engine != "sglang":  # vLLM would inspect each model class in one more interpreter.
        sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda run: run()
    gc.freeze()


def _fork_launches(connection: Connection) -> list[str]:
    """Returns only in a launch, with the module that it is to run and its arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No zombies, so that an ended launch is gone.
    while True:
        command, environment, folder = connection.recv()
        stdin, log = recv_handle(connection), recv_handle(connection)
        if os.fork() == 0:
            break
        os.close(stdin)
        os.close(log)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    connection.send(os.getpid())
    connection.close()
    for source, target in ((stdin, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return command


if __name__ == "__main__":
    _import_engine(sys.argv[1])
    sys.argv = _fork_launches(connect())
    if "HARNESS_GPU_COMPILE_MODE" not in os.environ:
        # At TP 2 even an eager engine compiles its embedding's mask, which takes a minute.
        torch.compiler.set_stance("force_eager")
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
