"""The input projections of SGLang's gated delta net, which it fuses into one GEMM on a GPU."""

import os
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from engine_harness.attaching import attach
from engine_harness.layers.gated.model import DEVICE
from kernel_routes.engines.session import Session

HIDDEN = 128


def _build() -> nn.Module:
    from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet

    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = Qwen3_5TextConfig(hidden_size=HIDDEN, full_attention_interval=4, **heads)
    with set_default_torch_dtype(torch.bfloat16), DEVICE:
        layer = Qwen3_5GatedDeltaNet(config, 0)
    weights = layer.in_proj_qkvz.weight.normal_(), layer.in_proj_ba.weight.normal_()
    layer.finalize_fused_in_proj()
    if DEVICE.type == "cpu":  # There it fuses nothing.
        layer._fused_in_proj_weight = torch.cat(weights)
        layer._fused_in_proj_qkvz_width = len(weights[0])
    return layer


@torch.no_grad()
def packed_report() -> dict[str, Any]:
    os.environ["KERNEL_ROUTES"] = "packed-linear"
    session = Session(SimpleNamespace(device=DEVICE.type), "sglang", DEVICE, 0, None)
    attach(session, nn.ModuleDict({"gdn": _build()}))
    return session.snapshot()["routes"]["packed-linear"]


@torch.no_grad()
def count_calls(batches: list[int]) -> dict[str, int]:
    """Of deterministic-linear, for each layer. An update comes before each batch."""
    from sglang.srt.runtime_context import process_model_config

    os.environ["KERNEL_ROUTES"] = "deterministic-linear"
    layer = _build()
    runner = SimpleNamespace(device=DEVICE.type, model_config=process_model_config())
    session = Session(runner, "sglang", DEVICE, 0, "the mode")
    attach(session, nn.ModuleDict({"gdn": layer}))
    for tokens in batches:
        layer.finalize_fused_in_proj()  # As the model's load_weights ends.
        layer._forward_input_proj(torch.ones(tokens, HIDDEN, dtype=torch.bfloat16, device=DEVICE))
    return session.snapshot()["routes"]["deterministic-linear"]["calls"]
