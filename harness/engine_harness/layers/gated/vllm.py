"""vLLM's GatedResidual. See model.py."""

import contextlib
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config

from engine_harness.layers.gated.model import DEVICE, HIDDEN, RANK, STREAMS, GatedLayers

HAS_CUTE_KERNELS = DEVICE.type == "cuda" and all(map(find_spec, ("cutlass", "quack")))


class VllmGatedLayers(GatedLayers):
    engine = "vllm"

    def __init__(self, config: Any) -> None:
        self._config = config

    @contextlib.contextmanager
    def mode(self, invariant: bool) -> Iterator[None]:
        from vllm.model_executor.determinism.batch_invariant import resolve_tuned_matmul_configs

        variables = mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(invariant)))
        with variables, set_current_vllm_config(self._config):
            if DEVICE.type == "cuda":
                resolve_tuned_matmul_configs()
            yield

    def build(self, use_combine: bool) -> nn.Module:
        from vllm.models.qwen4_exp.nvidia import hyperconnection

        config = hyperconnection.HyperConnectionConfig(
            hc_count=STREAMS,
            hidden_size=HIDDEN,
            params_dtype=torch.bfloat16,
            hc_lowrank=RANK,
            hc_per_branch_norm=True,
        )
        # Where it is supported, the constructor imports the CuTe DSL.
        name = "hc_up_gate_mix_small_m_supported"
        supported = getattr(hyperconnection, name) if HAS_CUTE_KERNELS else lambda *_: False
        with DEVICE, mock.patch.object(hyperconnection, name, supported):
            module = hyperconnection.GatedResidual(config, use_combine)
        for child in module.children():
            child.cpu_linear = nn.functional.linear  # What loading would set on the CPU.
        return module

    def mix(self, module: Any, hidden: Tensor) -> list[Tensor]:
        return [out for out in module.mix(hidden)[1:] if out is not None]
