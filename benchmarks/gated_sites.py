"""Time per gated-residual site, norm included, through an engine's own module.

    python benchmarks/gated_sites.py sglang

Run it in the engine's environment, with this project and harness/ installed.
"""

import argparse
import contextlib
import importlib
import importlib.util
import tempfile
from pathlib import Path

import torch

from engine_harness import checkpoints, settings
from engine_harness.layers.gated.model import HIDDEN, STREAMS, GatedLayers
from kernel_routes import text
from kernel_routes.autotune import timer

SITES = 16  # Their weights are four times the size of L2.
TOKEN_COUNTS = (1, 8, 16, 32, 128, 1024)


def microseconds(layers: GatedLayers, routes: str, invariant: bool) -> list[str]:
    cells = []
    with layers.model(routes, invariant, SITES) as (model, _):
        for tokens in TOKEN_COUNTS:
            hidden = torch.randn(tokens, STREAMS * HIDDEN, dtype=torch.bfloat16, device="cuda")
            with_overlap, _ = timer.time_all({"": lambda i, x=hidden: model[i].mix(x)}, SITES)
            cells.append(f"{with_overlap['']:.1f}")
    return cells


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=("vllm", "sglang"))
    engine = parser.parse_args().engine
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    cases = {"stock, invariant mode": ("off", True), "gated-residual": ("gated-residual", False)}
    # vLLM's default kernels are written in the CuTe DSL.
    if engine == "sglang" or all(map(importlib.util.find_spec, ("cutlass", "quack"))):
        cases = {"stock": ("off", False), **cases}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        model = checkpoints.write_qwen(Path(folder), checkpoints.TINY, seed=0)
        driver = importlib.import_module(f"engine_harness.layers.v4.{engine}").Driver
        layers = driver(str(model), settings.small_server(engine, gpu=True)).gated
        rows = [(name, *microseconds(layers, *case)) for name, case in cases.items()]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(text.table([("microseconds at tokens", *TOKEN_COUNTS), *rows]))


if __name__ == "__main__":
    main()
