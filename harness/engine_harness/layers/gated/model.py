"""A gated-residual site and a final mixer of Qwen3.8-Flash-Next, built by an engine.

The whole model needs kernels that few machines have.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine_harness.attaching import attach
from kernel_routes.engines.session import Session

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HIDDEN, STREAMS, RANK = (2560, 4, 320) if DEVICE.type == "cuda" else (64, 4, 32)


class GatedLayers:
    engine: str

    def mode(self, invariant: bool) -> contextlib.AbstractContextManager[Any]:
        """Turns the engine's invariant mode on or off."""
        raise NotImplementedError

    def build(self, use_combine: bool) -> nn.Module:
        raise NotImplementedError

    def mix(self, module: Any, hidden: Tensor) -> list[Tensor]:
        """By the engine's own method: the block's input, and the injection if it gives one."""
        raise NotImplementedError

    @contextlib.contextmanager
    def model(
        self, routes: str, invariant: bool, sites: int = 1
    ) -> Iterator[tuple[nn.ModuleList, Session]]:
        """That many sites, and then the final mixer."""
        os.environ["KERNEL_ROUTES"] = routes
        with self.mode(invariant):
            model = nn.ModuleList(self.build(i < sites) for i in range(sites + 1))
            model.requires_grad_(False).to(DEVICE, torch.bfloat16)
            torch.manual_seed(0)
            for parameter in model.parameters():
                parameter.normal_(std=2 * parameter.shape[-1] ** -0.5)
            session = Session(self, self.engine, DEVICE, 0, "the mode" if invariant else None)
            attach(session, model)
            yield model, session

    @torch.no_grad()
    def run(
        self, routes: str, invariant: bool, batches: list[int]
    ) -> tuple[list[list[np.ndarray]], dict[str, Any]]:
        """The outputs for the first rows of one input, for each batch size; and the report."""
        with self.model(routes, invariant) as (model, session):
            hidden = torch.randn(max(batches), STREAMS * HIDDEN, device=DEVICE).bfloat16()
            outputs = [
                [out.float().cpu().numpy() for m in model for out in self.mix(m, hidden[:n])]
                for n in batches
            ]
            return outputs, session.snapshot()
