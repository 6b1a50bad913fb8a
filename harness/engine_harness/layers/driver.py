"""One process for everything that needs no server, since importing an engine takes long."""

from typing import Any

import torch

from engine_harness import inspection
from engine_harness.layers.gated.model import DEVICE, GatedLayers
from engine_harness.layers.qsa import model as qsa
from engine_harness.layers.v4.model import Layers, gaussian


class LayersDriver(Layers):
    gated: GatedLayers

    def run_gated(self, *args: Any) -> Any:
        return self.gated.run(*args)

    def run_topk(self, *args: Any) -> Any:
        return qsa.run(self.engine, *args)

    def audit(self, *args: Any) -> Any:
        return inspection.audit(*args)

    def refusal(self, *args: Any) -> str:
        return inspection.refusal(self.engine, *args)

    @torch.no_grad()
    def record(self, folder: str) -> None:
        self.start("aux-gemv-exact")
        x = gaussian("x", 0, 6, scale=1).to(DEVICE)[1::2]  # Strided and offset.
        inspection.record(self.engine, folder, self.projections(self.layers[0])[0], x)
