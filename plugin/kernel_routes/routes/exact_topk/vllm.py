"""exact-topk in vLLM."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.exact_topk import model
from kernel_routes.routes.exact_topk.model import ExactTopk


def _topk(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    out: Tensor = call["block_indices"]
    k = call["token_topk"] // call["compress_ratio"]
    if model.try_topk(call["logits"], call["visible_blocks"], k, None, out) is None:
        original(*args, **kwargs)


_PARAMETERS = ("logits", "visible_blocks", "token_topk", "compress_ratio", "block_indices")
HOOKS = (Hook("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer:_topk", _topk, _PARAMETERS),)


def _k_by_indexer(loaded: LoadedModel) -> dict[str, int]:
    from vllm.models.qwen4_exp.nvidia.qsa_indexer import QSAIndexer

    return {
        name: module.token_topk // module.compress_ratio
        for name, module in loaded.model.named_modules()
        if isinstance(module, QSAIndexer)
    }


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(_k_by_indexer(loaded))


def attach(route: str, loaded: LoadedModel) -> ExactTopk:
    return ExactTopk(loaded, _k_by_indexer(loaded))
