"""One TP rank of a one-layer Kimi-K3 on the CPU, built and loaded by an engine.

Its attention and experts need a GPU, so the layer runs as far as its replicated projections.
"""

import os
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine_harness.attaching import attach
from kernel_routes.engines.session import Session

RANKS = 2
CONFIG = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "num_experts": 16,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 512,
    "routed_expert_hidden_size": 64,
    "linear_attn_config": {
        "kda_layers": [],
        "full_attn_layers": [1],
        "head_dim": 16,
        "num_heads": 4,
    },
}


def gaussian(name: str, rows: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
    shape = rows, CONFIG["hidden_size"]
    return torch.randn(shape, generator=generator, dtype=torch.float32).bfloat16()


def checkpoint(config: dict[str, Any], seed: int) -> dict[str, Tensor]:
    """The layer's input projections, under the names that Kimi-K3 is published with."""
    rows = {
        "self_attn.q_a_proj": config["q_lora_rank"],
        "self_attn.kv_a_proj_with_mqa": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "self_attn.g_proj": config["num_attention_heads"] * config["v_head_dim"],
        "block_sparse_moe.routed_expert_down_proj": config["routed_expert_hidden_size"],
        "block_sparse_moe.gate": config["num_experts"],
    }
    return {f"layers.0.{name}.weight": gaussian(name, n, seed) for name, n in rows.items()}


class KimiLayers:
    engine: str
    rank: int

    def build(self, config: dict[str, Any]) -> nn.Module:
        raise NotImplementedError

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """By the model's own `load_weights`."""
        raise NotImplementedError

    def project(self, x: Tensor) -> dict[str, Tensor]:
        """By the layer's own methods: `latent`, `down` and `router`, and perhaps `gate`."""
        raise NotImplementedError

    def start(self, routes: str, **changes: Any) -> dict[str, int]:
        """Returns the bytes of each parameter's storage, before anything is loaded."""
        os.environ["KERNEL_ROUTES"] = routes
        self._config = CONFIG | changes
        self._session = Session(self, self.engine, torch.device("cpu"), self.rank, None)
        self.model = self.build(self._config).requires_grad_(False)
        attach(self._session, self.model)
        return {name: p.untyped_storage().nbytes() for name, p in self.model.named_parameters()}

    @torch.no_grad()
    def run(self, seed: int, tokens: int) -> dict[str, tuple[str, np.ndarray]]:
        weights = checkpoint(self._config, seed)
        if not self._config["mla_use_output_gate"]:
            del weights["layers.0.self_attn.g_proj.weight"]
        self.load(weights.items())
        outputs = self.project(gaussian("x", tokens))
        return {name: (str(out.dtype), out.float().numpy()) for name, out in outputs.items()}

    def report(self) -> dict[str, Any]:
        return self._session.snapshot()["routes"]
