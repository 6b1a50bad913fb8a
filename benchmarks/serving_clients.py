"""Each engine's own benchmark client, in this process: importing one takes longer than a load."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

FIGURES = ("output_throughput", "median_itl_ms", "median_ttft_ms")
Send = Callable[[list[str]], dict[str, Any]]  # From a command line to the client's results.


class Load(NamedTuple):
    at_once: int
    requests: int
    tokens_in: int
    tokens_out: int

    def __str__(self) -> str:
        return f"{self.at_once} at once, {self.tokens_in} + {self.tokens_out} tokens"


def _vllm() -> Send:
    """`vllm bench serve`."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    own = ["--dataset-name=random", "--ignore-eos", "--temperature=0"]
    return lambda flags: serve.main(parser.parse_args([*own, *flags]))


def _sglang() -> Send:
    """`python -m sglang.benchmark.server_traffic`."""
    import argparse

    from sglang.benchmark.server_traffic import TrafficArgs, run_benchmark

    parser = argparse.ArgumentParser()
    TrafficArgs.add_cli_args(parser)
    own = ["--backend=sglang", "--dataset-name=random-ids", "--tokenize-prompt"]
    own += ["--random-range-ratio=1", "--warmup-requests=0", f"--output-file={os.devnull}"]
    return lambda flags: run_benchmark(TrafficArgs.from_cli_args(parser.parse_args([*own, *flags])))


class Client:
    def __init__(self, engine: str, model: Path, tokenizer: Path) -> None:
        self._send = {"vllm": _vllm, "sglang": _sglang}[engine]()
        self._flags = [f"--model={model}", f"--tokenizer={tokenizer}", "--seed=0", "--disable-tqdm"]

    def measure(self, url: str, load: Load) -> dict[str, float]:
        names = "max-concurrency", "num-prompts", "random-input-len", "random-output-len"
        flags = [f"--{name}={value}" for name, value in zip(names, load, strict=True)]
        flags += [f"--base-url={url}", *self._flags]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            found = self._send(flags)
        if found["total_output_tokens"] != load.requests * load.tokens_out:
            raise SystemExit(f"Some requests failed. The client said:\n{printed.getvalue()}")
        return {key: found[key] for key in FIGURES}
