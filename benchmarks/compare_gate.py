"""What `kernel-routes compare` says of a lossless route and of damaged weights, on SmolLM2.

    python benchmarks/compare_gate.py packed-linear --runs 10
    python benchmarks/compare_gate.py reordered scaled-layer two-bits lost-columns int8 --runs 3

The first run has the built-in prompts. Each other has 16 new ones from Python's own manual.
"""

import argparse
import contextlib
import io
import json
import random
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

from engine_harness import damage, trained_model
from engine_harness.http_server import HttpServer
from kernel_routes import cli
from kernel_routes.compare.prompts import BUILT_IN

PROMPTS = len(BUILT_IN)
WORDS = 10
AT_ONCE = {
    "vllm": {"max_num_seqs": PROMPTS, "max_num_batched_tokens": 1024},
    "sglang": {"max_running_requests": PROMPTS, "max_total_tokens": 2048},
}


def prompts_of(run: int) -> list[object]:
    paragraphs = (each.split() for each in "\n\n".join(topics.values()).split("\n\n"))
    openings = sorted({" ".join(words[:WORDS]) for words in paragraphs if len(words) > 3 * WORDS})
    random.Random(0).shuffle(openings)
    return [*BUILT_IN, *openings][run * PROMPTS :][:PROMPTS]


def candidate_for(name: str, source: Path, folder: Path) -> tuple[Path, str]:
    """Its model and its routes."""
    if name == "reordered":
        return damage.write_reordered(folder, source), "off"
    return (damage.write(folder, source, name), "off") if name in damage.KINDS else (source, name)


def compare(baseline: HttpServer, candidate: HttpServer, prompts: Path, output: Path) -> str:
    flags = f"--prompts={prompts}", f"--output={output}", f"--concurrency={PROMPTS}"
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(["compare", baseline.url, candidate.url, *flags])
    found = json.loads(output.read_text())
    drift = found.get("drift")
    if not drift:
        return f"{found['verdict']}: {found['reason']}"
    noises = {"repeated_error": drift["noise"], "extra_noise": drift["baseline_noise"]}
    shares = ", ".join(
        f"{name} {drift[name]['mean'] / noise:.0%} +/- {drift[name]['half_width'] / noise:.0%}"
        for name, noise in noises.items()
    )
    worst = f"worst steps {drift['worst_steps']:.1f}"
    return f"{found['verdict']}: noise {drift['noise']:.3f}, {shares}, {worst}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "candidates", nargs="+", help=f"routes, reordered, {', '.join(damage.KINDS)}"
    )
    parser.add_argument("--engine", choices=AT_ONCE, default="sglang")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--output", type=Path, help="a new folder that keeps the results files")
    arguments = parser.parse_args()
    gpu = torch.cuda.is_available()
    source = trained_model.download()
    options = {"gpu": gpu, "served_model_name": "model", **AT_ONCE[arguments.engine]}
    if gpu and arguments.engine == "sglang":
        options["mem_fraction_static"] = 0.3
    with (
        tempfile.TemporaryDirectory() as scratch,
        HttpServer(arguments.engine, source, "off", **options) as baseline,
    ):
        folder = arguments.output or Path(scratch, "results")
        folder.mkdir()
        for name in arguments.candidates:
            model, routes = candidate_for(name, source, Path(scratch, name))
            with HttpServer(arguments.engine, model, routes, **options) as candidate:
                baseline.wait()
                candidate.wait()
                for run in range(arguments.runs):
                    prompts = Path(scratch, "prompts.json")
                    prompts.write_text(json.dumps(prompts_of(run)))
                    shown = compare(baseline, candidate, prompts, folder / f"{name}-{run}.json")
                    print(f"{name}, run {run + 1}: {shown}", flush=True)


if __name__ == "__main__":
    main()
