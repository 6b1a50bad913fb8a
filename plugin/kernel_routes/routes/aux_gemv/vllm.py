"""The aux-gemv routes in vLLM."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.aux_gemv import model
from kernel_routes.routes.aux_gemv.model import AuxGemv, Site


def _project_main(layer: Any, hidden_states: Tensor) -> Any:
    gemm = getattr(layer, "_fused_wqa_wkv_gemm", None)  # Older releases call the layer itself.
    return gemm(hidden_states) if gemm else layer.fused_wqa_wkv(hidden_states)[0]


def _project(original: Callable[..., Any], layer: Any, hidden_states: Tensor) -> Any:
    """As in the engine, the main projection keeps the current stream and the others overlap it."""
    modules = [] if layer.compressor is None else [layer.compressor.fused_wkv_wgate]
    if layer.indexer is not None:
        modules += [layer.indexer.compressor.fused_wkv_wgate, layer.indexer.weights_proj]
    found = (model.find(module, hidden_states) for module in modules)
    projections = [projection for projection in found if projection]
    if not projections:
        return original(layer, hidden_states)

    from vllm import envs
    from vllm.utils.multi_stream_utils import execute_in_parallel

    groups = [p.launched_with for p in projections if p.launched_with[0] is p]
    streams = layer.aux_stream_list
    start, *done = layer.ln_events
    main, launched = execute_in_parallel(
        partial(_project_main, layer, hidden_states),
        [partial(model.launch, group, hidden_states) for group in groups],
        start,
        done[: len(groups)],
        streams[: len(groups)] if streams else streams,
        enable=len(hidden_states) <= envs.VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD,
    )
    outputs = [output for group in launched for output in group.values()]
    missing = [None] * (3 - len(outputs))  # A layer with no indexer has only one of the three.
    return main, *outputs, *missing


_ATTENTION = "vllm.models.deepseek_v4.attention:DeepseekV4Attention"
HOOKS = (
    Hook(
        f"{_ATTENTION}._run_parallel_input_projections",
        _project,
        ("hidden_states",),
        older=Hook(f"{_ATTENTION}.attn_gemm_parallel_execute", _project, ("hidden_states",)),
    ),
)


def _sites(loaded: LoadedModel) -> list[Site]:
    from vllm.models.deepseek_v4 import compressor
    from vllm.models.deepseek_v4.attention import DeepseekV4Attention

    # Older releases have one class for every platform.
    gpu_linear = getattr(compressor, "DeepseekV4CompressorKVScoreLinear", object)
    sites = []
    for layer, modules in model.sites_of(
        loaded.model, DeepseekV4Attention, compressor.DeepseekCompressor, "fused_wkv_wgate"
    ):
        as_on_a_gpu = isinstance(layer.compressor.fused_wkv_wgate, gpu_linear)
        sites.append(Site(modules, None if as_on_a_gpu else "this platform has a path of its own"))
    return sites


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(route, _sites(loaded))


def attach(route: str, loaded: LoadedModel) -> AuxGemv:
    return AuxGemv(route, loaded, _sites(loaded))
