"""SGLang's GatedResidual. See gated_layers.py."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from engine_harness.gated_layers import HIDDEN, RANK, STREAMS, GatedLayers


class SglangGatedLayers(GatedLayers):
    engine = "sglang"

    def mode(self, invariant: bool) -> contextlib.AbstractContextManager[Any]:
        from sglang.srt.runtime_context import get_exec

        return get_exec().deterministic.override(enable_deterministic_inference=invariant)

    def build(self, use_combine: bool) -> nn.Module:
        from sglang.srt.layers.hyperconnection import GatedResidual, HyperConnectionConfig

        config = HyperConnectionConfig(STREAMS, HIDDEN, hc_lowrank=RANK, hc_per_branch_norm=True)
        return GatedResidual(config, use_combine=use_combine)

    def mix(self, module: Any, hidden: Tensor) -> list[Tensor]:
        with torch.compiler.set_stance("force_eager"):  # The stock path would compile each batch.
            return [module.mix(hidden)[0]]
