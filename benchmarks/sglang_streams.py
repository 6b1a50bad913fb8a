"""Time per C4 layer of DeepSeek V4-Flash up to its attention, on SGLang's own streams.

    python benchmarks/sglang_streams.py

Run it in SGLang's environment, with this project and harness/ installed. The layers have one
rank's heads at TP 8. Their main and query projections run, in BF16; norms, RoPE, cache writes and
the indexer's scoring do not.
"""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch

from engine_harness import checkpoints, settings
from engine_harness.layers.v4 import sglang as v4
from engine_harness.layers.v4.model import HIDDEN, Layers
from kernel_routes import text
from kernel_routes.autotune import timer
from kernel_routes.routes.aux_gemv import model as aux_gemv

C4_LAYERS = 21
TOKEN_COUNTS = (1, 8, 16)


class Flash(Layers):
    engine = "sglang"

    def build(self) -> list[Any]:
        return v4.build((4,) * C4_LAYERS)

    def update(self, seed: int) -> None:
        for parameter in self.model.parameters():
            parameter.data.normal_(std=0.02)

    def unfuse(self) -> None:
        """Gives each projection a launch of its own, on its consumer's stream."""
        x = torch.zeros(1, HIDDEN, dtype=torch.bfloat16)
        for module in self.model.modules():
            if projection := aux_gemv.find(module, x):
                projection.launched_with = (projection,)

    def microseconds(self, tokens: int) -> str:
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        calls = {"layer": lambda i: v4.prepare(self.layers[i], x)}
        with_overlap, _ = timer.time_all(calls, C4_LAYERS)
        return f"{with_overlap['layer']:.1f}"


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        model = checkpoints.write_qwen(Path(folder), checkpoints.TINY, seed=0)
        v4.set_up(str(model), settings.small_server("sglang", gpu=True))
        flash = Flash()
        rows = [("microseconds at tokens", *TOKEN_COUNTS)]
        for route in ("off", *(f"aux-gemv-{k}" for k in ("split", "exact", "fp13", "packed"))):
            flash.start(route)
            rows.append((route, *map(flash.microseconds, TOKEN_COUNTS)))
        flash.unfuse()
        rows.append(("packed, a launch each", *map(flash.microseconds, TOKEN_COUNTS)))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n{text.table(rows)}")


if __name__ == "__main__":
    main()
