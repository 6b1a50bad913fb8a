"""Kimi-K3 in vLLM. See model.py."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from engine_harness.layers.kimi.model import RANKS, KimiLayers

_PROJECTION = re.compile(r"(qkv_a_(g_)?proj|expert_down_proj|\.gate)$")


class Driver(KimiLayers):
    engine = "vllm"

    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        """`model` is any that vLLM can configure itself for. Kimi's settings replace it."""
        load_general_plugins()
        self.rank = arguments.pop("rank")
        store = arguments.pop("store")
        arguments |= {"tensor_parallel_size": RANKS, "skip_tokenizer_init": True}
        self._engine_config = EngineArgs(model, **arguments).create_engine_config()
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(set_current_vllm_config(self._engine_config))
        init_distributed_environment(RANKS, self.rank, store, self.rank, "gloo")
        ensure_model_parallel_initialized(RANKS, 1)

    def build(self, config: dict[str, Any]) -> nn.Module:
        from vllm.models.kimi_k3.nvidia import mla, model
        from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig

        settings = self._engine_config
        settings.model_config.hf_text_config = KimiLinearConfig(**config)
        settings.compilation_config.static_forward_context.clear()
        backend = mock.MagicMock()
        backend.get_impl_cls().return_value.dcp_world_size = 1
        with contextlib.ExitStack() as stack:
            for owner, name, stand_in in (
                (torch.cuda, "Stream", object),
                (torch.cuda, "Event", object),
                (model, "maybe_init_gemm_rs_ar", lambda *_: False),
                (mla, "get_attn_backend", lambda *_, **__: backend),
                (mla, "get_mla_prefill_backend", mock.MagicMock()),
            ):
                stack.enter_context(mock.patch.object(owner, name, stand_in))
            stack.enter_context(set_default_torch_dtype(torch.bfloat16))
            built = model.KimiLinearModel(vllm_config=settings, prefix="model")
        for module in built.modules():
            module.cpu_linear = nn.functional.linear  # What loading would set on the CPU.
        built.layers[0].self_attn.aux_stream = None
        return built

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """After the first time, as vLLM's weight transfers do it: layer by layer, on meta."""
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod
        from vllm.model_executor.model_loader.reload import layerwise

        modules = self.model.named_modules()
        projections = nn.ModuleList(m for name, m in modules if _PROJECTION.search(name))
        if not vars(self.model).setdefault("is_loaded", False):
            layerwise.record_metadata_for_reloading(projections)
            self.model.load_weights(weights)
            self.model.is_loaded = True
            return
        layerwise.initialize_layerwise_reload(projections)
        self.model.load_weights(weights)
        with mock.patch.object(UnquantizedLinearMethod, "process_weights_after_loading"):
            layerwise.finalize_layerwise_reload(projections, self._engine_config.model_config)

    def project(self, x: Tensor) -> dict[str, Tensor]:
        layer = self.model.layers[0]
        layer.self_attn._apply_q_lora_attention = lambda positions, x, latent: latent
        latent, gate = layer.self_attn._forward_q_lora(None, x)
        down, router, _ = layer.mlp._maybe_overlap_router_and_down_proj(x)
        outputs = {"latent": latent, "down": down, "router": router}
        return outputs if gate is None else outputs | {"gate": gate}
