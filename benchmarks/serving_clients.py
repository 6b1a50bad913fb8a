"""Each engine's own benchmark client, in this process: importing one takes longer than a load."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

FIGURES = ("output_throughput", "median_itl_ms", "median_tpot_ms", "median_ttft_ms")


class Load(NamedTuple):
    at_once: int
    requests: int
    tokens_in: int
    tokens_out: int
    tokens_shared: int = 0  # Of those in: a prefix that all the requests have.

    def __str__(self) -> str:
        shared = f", {self.tokens_shared} cached" if self.tokens_shared else ""
        return f"{self.at_once} at once, {self.tokens_in} + {self.tokens_out} tokens{shared}"


# From a load and the flags that both clients take, to the client's results.
Send = Callable[[Load, list[str]], dict[str, Any]]


def _vllm() -> Send:
    """`vllm bench serve`."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)

    def send(load: Load, flags: list[str]) -> dict[str, Any]:
        own = ["--dataset-name=random", "--ignore-eos", "--temperature=0"]
        own += [f"--random-prefix-len={load.tokens_shared}"]
        return serve.main(parser.parse_args([*own, *flags]))

    return send


def _sglang() -> Send:
    """`python -m sglang.benchmark.server_traffic`."""
    import argparse

    from sglang.benchmark.server_traffic import TrafficArgs, run_benchmark

    parser = argparse.ArgumentParser()
    TrafficArgs.add_cli_args(parser)

    def send(load: Load, flags: list[str]) -> dict[str, Any]:
        own = ["--backend=sglang", "--tokenize-prompt", "--warmup-requests=0"]
        own += [f"--output-file={os.devnull}"]
        if load.tokens_shared:
            own += ["--dataset-name=generated-shared-prefix", "--gsp-num-groups=1"]
            own += [f"--gsp-prompts-per-group={load.requests}"]
            own += [f"--gsp-system-prompt-len={load.tokens_shared}"]
            own += [f"--gsp-question-len={load.tokens_in - load.tokens_shared}"]
            own += [f"--gsp-output-len={load.tokens_out}"]
        else:
            own += ["--dataset-name=random-ids", "--random-range-ratio=1"]
        return run_benchmark(TrafficArgs.from_cli_args(parser.parse_args([*own, *flags])))

    return send


class Client:
    def __init__(self, engine: str, model: Path, tokenizer: Path, stream_interval: int) -> None:
        # vLLM's client times each reply, where SGLang's times each token.
        self._tokens_per_gap = stream_interval if engine == "vllm" else 1
        self._send = {"vllm": _vllm, "sglang": _sglang}[engine]()
        self._flags = [f"--model={model}", f"--tokenizer={tokenizer}", "--disable-tqdm"]

    def measure(self, url: str, load: Load, seed: int) -> dict[str, float]:
        """A new seed gives prompts that are in no prefix cache."""
        flags = [f"--max-concurrency={load.at_once}", f"--num-prompts={load.requests}"]
        flags += [f"--random-input-len={load.tokens_in - load.tokens_shared}"]
        flags += [f"--random-output-len={load.tokens_out}"]
        flags += [f"--base-url={url}", f"--seed={seed}", *self._flags]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            found = self._send(load, flags)
        if found["total_output_tokens"] != load.requests * load.tokens_out:
            raise SystemExit(f"Some requests failed. The client said:\n{printed.getvalue()}")
        found["median_itl_ms"] /= self._tokens_per_gap
        return {key: found[key] for key in FIGURES}
