"""A C4 and a C128 attention layer of DeepSeek V4, built by an engine, with the routes attached.

The whole model needs kernels that few machines have, so each engine's driver builds the layers
alone and runs them as far as their input projections.
"""

import os
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from engine_harness.attaching import attach
from engine_harness.layers.gated.model import DEVICE
from kernel_routes.engines.session import Session
from kernel_routes.selection import Route

HIDDEN = 4096 if DEVICE.type == "cuda" else 256
COMPRESS_RATIOS = (4, 128)


def gaussian(name: str, seed: int, rows: int, scale: float = 0.02) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
    values = torch.randn((rows, HIDDEN), generator=generator, device="cpu", dtype=torch.float32)
    return (scale * values).bfloat16()


class Layers:
    engine: str

    def start(self, routes: str) -> None:
        """New layers under these routes. One process serves all, since imports take long."""
        os.environ["KERNEL_ROUTES"] = routes
        self.layers = self.build()
        self.model = nn.ModuleDict({"layers": nn.ModuleList(self.layers)}).requires_grad_(False)
        self._graphs: dict[tuple[int, int], Callable[[Tensor], list[Tensor]]] = {}
        self.update(seed=0)
        self._session = Session(self, self.engine, DEVICE, rank=0, invariant_mode=None)
        attach(self._session, self.model)

    def start_auto(self) -> None:
        """As on a device where every route that `auto` may pick was measured ahead."""
        with mock.patch.object(Route, "ahead_in", lambda _, target: ((self.engine, target.arch),)):
            self.start("auto,-packed-kv")  # That one needs a whole engine.

    def build(self) -> list[Any]:
        raise NotImplementedError

    def projections(self, layer: Any) -> list[Any]:
        """The main projection's module, then the auxiliary ones, largest first."""
        raise NotImplementedError

    def project(self, layer: Any, x: Tensor) -> list[Tensor]:
        """Their outputs, by the engine's own method."""
        raise NotImplementedError

    def update(self, seed: int) -> None:
        for i, layer in enumerate(self.layers):
            for j, module in enumerate(self.projections(layer)):
                module.weight.data.copy_(gaussian(f"{i}.{j}", seed, len(module.weight)))

    def _capture(self, layer: Any, example: Tensor) -> Callable[[Tensor], list[Tensor]]:
        self.project(layer, example)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = self.project(layer, example)

        def replay(x: Tensor) -> list[Tensor]:
            example.copy_(x)
            graph.replay()
            return outputs

        return replay

    @torch.no_grad()
    def run(self, index: int, tokens: int, seed: int) -> list[tuple[str, bool, np.ndarray]]:
        """Each output's type, density and values. On a GPU, a graph is captured once and kept."""
        self._session.before_step()
        layer = self.layers[index]
        x = gaussian("x", seed, tokens, scale=1).to(DEVICE)
        if x.is_cuda and (index, tokens) not in self._graphs:
            self._graphs[index, tokens] = self._capture(layer, torch.zeros_like(x))
        outputs = self._graphs[index, tokens](x) if x.is_cuda else self.project(layer, x)
        return [(str(o.dtype), o.is_contiguous(), o.float().cpu().numpy()) for o in outputs]

    def report(self) -> dict[str, Any]:
        return self._session.snapshot()
