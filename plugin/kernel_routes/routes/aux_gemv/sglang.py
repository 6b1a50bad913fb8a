"""The aux-gemv routes in SGLang, where each projection is asked for on a stream of its own."""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.aux_gemv import model
from kernel_routes.routes.aux_gemv.model import AuxGemv, AuxProjection, Site


class _SharedLaunch:
    """The first consumer launches for all, on its stream, and the others wait for that.

    The outputs are held until the layer has joined its streams, so none is reused too early.
    """

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self._outputs: dict[AuxProjection, Tensor] = {}
        self._done: Any = None

    def output(self, projection: AuxProjection) -> Tensor:
        if projection not in self._outputs:
            self._outputs |= model.launch(projection.launched_with, self.x)
            self._done = torch.cuda.current_stream().record_event() if self.x.is_cuda else None
        elif self._done is not None:
            self._done.wait()
        return self._outputs[projection]


_shared = contextvars.ContextVar[_SharedLaunch | None]("shared_launch", default=None)


def _prepare(original: Callable[..., Any], layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.models.deepseek_v4 import is_in_breakable_cuda_graph

    # A breakable graph replays some consumers eagerly, where they could not launch for the rest.
    if torch.compiler.is_compiling() or is_in_breakable_cuda_graph():
        return original(layer, x, *args, **kwargs)
    token = _shared.set(_SharedLaunch(x))
    try:
        return original(layer, x, *args, **kwargs)
    finally:
        _shared.reset(token)


def _project(module: Any, x: Tensor) -> Tensor | None:
    projection = model.find(module, x)
    if projection is None:
        return None
    shared = _shared.get()
    if shared is not None and shared.x is x:
        return shared.output(projection)
    return model.launch([projection], x)[projection]


def _compute_wkv_gate(original: Callable[..., Tensor], compressor: Any, x: Tensor) -> Tensor:
    out = _project(compressor.wkv_gate, x)
    return original(compressor, x) if out is None else out


def _compute_kv_score(
    original: Callable[..., Tensor], compressor: Any, x: Tensor, forward_batch: Any
) -> Tensor:
    """In older releases this holds the GEMM itself, and then context parallelism's gather."""
    from sglang.srt.layers.attention.dsv4.compressor import dsa_use_prefill_cp

    out = None if dsa_use_prefill_cp(forward_batch) else _project(compressor.wkv_gate, x)
    return original(compressor, x, forward_batch) if out is None else out


def _compute_weights(
    original: Callable[..., Tensor], indexer: Any, x: Tensor, skip_scale: bool = False
) -> Tensor:
    out = _project(indexer.weights_proj, x)
    if out is None:
        return original(indexer, x, skip_scale)
    return out if skip_scale else out * indexer.weight_scale


_DSV4 = "sglang.srt.layers.attention.dsv4"
_COMPRESSOR = f"{_DSV4}.compressor:Compressor"
HOOKS = (
    Hook(
        f"{_COMPRESSOR}._compute_wkv_gate",
        _compute_wkv_gate,
        ("x",),
        older=Hook(f"{_COMPRESSOR}.compute_kv_score", _compute_kv_score, ("x", "forward_batch")),
    ),
    Hook(f"{_DSV4}.indexer:C4Indexer.compute_weights", _compute_weights, ("x", "skip_scale")),
    *(
        Hook(f"sglang.srt.models.deepseek_v4:MQALayer.{method}", _prepare, ("x",))
        for method in ("_forward_prepare", "_forward_prepare_multi_stream")
    ),
)


def _sites(loaded: LoadedModel) -> list[Site]:
    from sglang.srt.layers.attention.dsv4.compressor import Compressor
    from sglang.srt.models.deepseek_v4 import MQALayer

    found = model.sites_of(loaded.model, MQALayer, Compressor, "wkv_gate")
    return [Site(modules) for _, modules in found]


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(route, _sites(loaded))


def attach(route: str, loaded: LoadedModel) -> AuxGemv:
    return AuxGemv(route, loaded, _sites(loaded))
