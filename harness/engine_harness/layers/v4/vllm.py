"""DeepSeek V4's attention layers in vLLM, as a GPU builds them. See model.py."""

import contextlib
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from engine_harness.launch import other_release
from engine_harness.layers.driver import LayersDriver
from engine_harness.layers.gated.vllm import VllmGatedLayers
from engine_harness.layers.v4.model import COMPRESS_RATIOS, DEVICE, HIDDEN
from engine_harness.vllm_driver import known_arguments
from transformers import DeepseekV4Config

_LAYER_TYPES = {4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


def _widening_mm(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return a.to(out_dtype) @ b.to(out_dtype)


def _build(config: Any) -> list[Any]:
    from vllm.models.deepseek_v4 import attention, compressor
    from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLABackend

    class Attention(attention.DeepseekV4Attention):
        backend_cls = DeepseekV4FlashMLABackend
        get_padded_num_q_heads = staticmethod(lambda heads: heads)
        forward_mqa = _o_proj = None  # What a platform adds comes after the projections.

    streams = [torch.cuda.Stream() for _ in range(3)] if DEVICE.type == "cuda" else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(attention, "SparseAttnIndexer", nn.Identity))
        if DEVICE.type == "cpu":  # The CPU platform would put an ordinary linear in compressors.
            platform = mock.Mock(wraps=compressor.current_platform, device_type="cpu")
            platform.is_cpu = lambda: False
            stack.enter_context(mock.patch.object(compressor, "current_platform", platform))
            stack.enter_context(mock.patch.object(torch.cuda, "Event", object))
        stack.enter_context(set_default_torch_dtype(torch.bfloat16))
        stack.enter_context(DEVICE)
        prefixes = [f"layers.{i}" for i in range(len(COMPRESS_RATIOS))]
        return [Attention(config, prefix, aux_stream_list=streams) for prefix in prefixes]


class Driver(LayersDriver):
    engine = "vllm"

    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        """`model` is any that vLLM can configure itself for; V4's settings then take its place."""
        load_general_plugins()
        arguments["kernel_config"] = {"enable_jit_warmup": False}
        arguments = known_arguments(arguments)
        config = EngineArgs(model, skip_tokenizer_init=True, **arguments).create_engine_config()
        config.model_config.hf_config = DeepseekV4Config(
            hidden_size=HIDDEN,
            num_attention_heads=8,
            o_groups=1,
            max_position_embeddings=1024,
            num_hidden_layers=len(COMPRESS_RATIOS),
            layer_types=[_LAYER_TYPES[ratio] for ratio in COMPRESS_RATIOS],
        )
        config.cache_config.block_size = 256
        if other_release("vllm"):  # It reads the checkpoint's own fields, and has one cache type.
            vars(config.model_config.hf_config).update(
                compress_ratios=COMPRESS_RATIOS, rope_parameters={"rope_type": "default"}
            )
            config.cache_config.cache_dtype = "fp8"
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, Path("store").absolute().as_uri(), 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        self._config = config
        self.gated = VllmGatedLayers(config)
        if DEVICE.type == "cpu":
            torch.mm = _widening_mm  # Torch has `out_dtype` only on CUDA.

    def start(self, routes: str) -> None:
        with set_current_vllm_config(self._config):
            super().start(routes)

    def run_topk(self, *args: Any) -> Any:
        with set_current_vllm_config(self._config):
            return super().run_topk(*args)

    def build(self) -> list[Any]:
        self._config.compilation_config.static_forward_context.clear()
        layers = _build(self._config)
        for module in nn.ModuleList(layers).modules():
            module.cpu_linear = nn.functional.linear  # What loading would set on the CPU.
        return layers

    def projections(self, layer: Any) -> list[Any]:
        modules = [layer.fused_wqa_wkv, layer.compressor.fused_wkv_wgate]
        if layer.indexer is not None:
            modules += [layer.indexer.compressor.fused_wkv_wgate, layer.indexer.weights_proj]
        return modules

    def project(self, layer: Any, x: Tensor) -> list[Tensor]:
        run = getattr(layer, "_run_parallel_input_projections", None)
        return [out for out in (run or layer.attn_gemm_parallel_execute)(x) if out is not None]
