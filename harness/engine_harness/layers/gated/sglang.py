"""SGLang's GatedResidual. See model.py."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from engine_harness.layers.gated.model import DEVICE, HIDDEN, RANK, STREAMS, GatedLayers


class SglangGatedLayers(GatedLayers):
    engine = "sglang"

    @contextlib.contextmanager
    def mode(self, invariant: bool) -> Iterator[None]:
        from sglang.srt.batch_invariant_ops import set_batch_invariant_mode
        from sglang.srt.runtime_context import get_exec

        with (
            get_exec().deterministic.override(enable_deterministic_inference=invariant),
            set_batch_invariant_mode(invariant and DEVICE.type == "cuda"),
        ):
            yield

    def build(self, use_combine: bool) -> nn.Module:
        from sglang.srt.layers.hyperconnection import GatedResidual, HyperConnectionConfig

        config = HyperConnectionConfig(STREAMS, HIDDEN, hc_lowrank=RANK, hc_per_branch_norm=True)
        return GatedResidual(config, use_combine=use_combine)

    def mix(self, module: Any, hidden: Tensor) -> list[Tensor]:
        with torch.compiler.set_stance("force_eager"):  # The stock path would compile each batch.
            return [module.mix(hidden)[0]]
