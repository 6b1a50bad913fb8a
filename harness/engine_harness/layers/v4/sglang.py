"""DeepSeek V4's attention layers in SGLang. See model.py."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.plugins import load_plugins
from torch import Tensor

from engine_harness.layers.driver import LayersDriver
from engine_harness.layers.gated.sglang import SglangGatedLayers
from engine_harness.layers.gdn import sglang as gdn
from engine_harness.layers.v4.model import COMPRESS_RATIOS, DEVICE, HIDDEN


def _backend(outputs: dict[Any, Tensor]) -> Any:
    """SGLang's own order and streams for the indexer, with the kernels past the projections cut."""
    from sglang.srt.layers.attention.dsv4.indexer import C4IndexerBackendMixin

    class Backend(C4IndexerBackendMixin):
        def forward_core_compressor(
            self, x: Tensor, forward_batch: Any, layer_id: int, compressor: Any
        ) -> None:
            # A copy, on the consumer's stream: it is wrong if that stream did not wait.
            outputs[compressor.wkv_gate] = compressor.compute_kv_score(x, forward_batch).clone()

        forward_indexer_compressor = forward_core_compressor

        def forward_c4_indexer(
            self, c4_indexer: Any, x: Tensor, q_lora: Tensor, **call: Any
        ) -> None:
            arguments = (x, q_lora, c4_indexer, None, call["forward_batch"])
            if call["enable_multi_stream"]:
                streams = (call["alt_streams"], call["q_lora_ready"])
                _, weights = self._forward_prepare_multi_stream(*arguments, *streams)
            else:
                _, weights = self._forward_prepare_normal(*arguments)
            outputs[c4_indexer.weights_proj] = weights

    return Backend()


def build(ratios: tuple[int, ...], heads: int = 8) -> list[Any]:
    from sglang.srt.configs.deepseek_v4 import DeepSeekV4Config
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.models.deepseek_v4 import MQALayer

    config = DeepSeekV4Config(
        architectures=["DeepseekV4ForCausalLM"],
        quantization_config=None,
        kv_source_layer_ids=[],
        index_source_layer_ids=[],
        engram_layer_ids=[],
        engram_num_embeddings=[],
        hidden_size=HIDDEN,
        num_attention_heads=heads,
        o_groups=1,
        max_position_embeddings=1024,
        compress_ratios=list(ratios),
        rope_scaling={"factor": 2.0, "original_max_position_embeddings": 512, "type": "yarn"},
    )
    config.head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    streams = [torch.cuda.Stream() for _ in range(5)] if DEVICE.type == "cuda" else None
    with set_default_torch_dtype(torch.bfloat16), DEVICE:
        layers = [MQALayer(config, i, alt_streams=streams) for i in range(len(ratios))]
    for layer in layers:
        # The query's GEMMs stay, since they compete for the GPU. Norms, RoPE and the cache go.
        layer._normalize_q_lora = lambda q: (q.contiguous(),) * 2
        layer._compute_q_b = lambda q, *_, layer=layer: layer.wq_b(q)[0]
        layer._compute_kv_to_cache = lambda *_, **__: None
        if indexer := layer.indexer:
            indexer.compute_q = lambda q, _, w, *__, indexer=indexer: (indexer.wq_b(q), w.clone())
    return layers


def set_up(model: str, arguments: dict[str, Any], rank: int = 0, store: str = "") -> None:
    """`model` is any that SGLang can configure itself for."""
    load_plugins()
    from sglang.srt import runtime_context
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.server_args import ServerArgs

    server_args = ServerArgs(model_path=model, skip_tokenizer_init=True, **arguments)
    placement = {}
    if hasattr(runtime_context, "SpawnRanks"):  # Older releases ask the process groups.
        placement["ranks"] = runtime_context.SpawnRanks(world_rank=rank, gpu_id=0)
    runtime_context.publish(server_args, role="scheduler", **placement)
    store = store or Path("store").absolute().as_uri()
    init_distributed_environment(arguments.get("tp_size", 1), rank, store, rank, "gloo")
    initialize_model_parallel()


def prepare(layer: Any, x: Tensor) -> dict[Any, Tensor]:
    """Runs the layer up to its attention, on several streams where there is a GPU."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    outputs: dict[Any, Tensor] = {}
    batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, attn_cp_metadata=None)
    method = layer._forward_prepare_multi_stream if x.is_cuda else layer._forward_prepare
    method(x, None, batch, _backend(outputs))
    return outputs


class Driver(LayersDriver):
    engine = "sglang"
    gated = SglangGatedLayers()

    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        os.environ["SGLANG_OPT_FP8_WO_A_GEMM"] = "0"  # Older releases would want an FP8 model.
        set_up(model, arguments)

    def count_gdn_calls(self, batches: list[int]) -> dict[str, int]:
        from kernel_routes.engines import hooks
        from kernel_routes.routes.deterministic_linear import sglang as route

        for hook in route.HOOKS:  # As in a server, before the mode registers its functions.
            hooks.install(hook)
        with self.gated.mode(invariant=True):
            return gdn.count_calls(batches)

    def packed_gdn_report(self) -> dict[str, Any]:
        return gdn.packed_report()

    def build(self) -> list[Any]:
        return build(COMPRESS_RATIOS)

    def projections(self, layer: Any) -> list[Any]:
        modules = [layer.wqkv_a, layer.compressor.wkv_gate]
        if layer.indexer is not None:
            modules += [layer.indexer.compressor.wkv_gate, layer.indexer.weights_proj]
        return modules

    def project(self, layer: Any, x: Tensor) -> list[Tensor]:
        main: list[Tensor] = []
        with layer.wqkv_a.register_forward_hook(lambda _, __, out: main.append(out[0])):
            outputs = prepare(layer, x)
        return [*main, *(outputs[module] for module in self.projections(layer)[1:])]
