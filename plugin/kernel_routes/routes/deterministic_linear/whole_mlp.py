"""Gives every rank the whole of a dense MLP whose shards would be no subtrees of the sum.

GLM-4.5-Air has one such layer, and fits on no single GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from kernel_routes import models
from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.kernels.gemm import summation
from kernel_routes.layers.linear.ranks import rank_share

Original = Callable[..., Any]
_VLLM_LINEAR = "vllm.model_executor.layers.linear"
_PARAMETERS = ("hidden_size", "intermediate_size", "hidden_act", "quant_config")


def is_needed(config: Any, ranks: int) -> bool:
    """For the Transformers config of an unquantized model."""
    if ranks == 1 or models.find(config.model_type).replicable_mlp is None:
        return False
    return not summation.can_be_sharded(config.intermediate_size)


def _is_replicated(arguments: dict[str, Any]) -> bool:
    """A shared expert has the same class, and its ranks' results are summed with the experts'."""
    if "shared_expert" in arguments["prefix"] or arguments["quant_config"] is not None:
        return False
    return not summation.can_be_sharded(arguments["intermediate_size"])


def _without_tp(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs, disable_tp=True)


def _build_in_vllm(original: Original, mlp: Any, **arguments: Any) -> None:
    classes = ("MergedColumnParallelLinear", "RowParallelLinear")
    wrapped = [Hook(f"{_VLLM_LINEAR}:{name}.__init__", _without_tp) for name in classes]
    with hooks.installed(*(wrapped if _is_replicated(arguments) else ())):
        original(mlp, **arguments)


def _give_share(rank: int, layer: Any, inputs: Any, output: Any) -> tuple[Tensor, None]:
    """SGLang still sums the ranks' results."""
    return rank_share(output[0], rank), None


def _build_in_sglang(original: Original, mlp: Any, **arguments: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    if arguments.get("parallel_group") != "tp" or not _is_replicated(arguments):
        original(mlp, **arguments)
        return
    original(mlp, **arguments | {"parallel_group": "replicated"})
    mlp.down_proj.register_forward_hook(partial(_give_share, get_parallel().tp_rank))


def in_vllm(config: Any) -> None:
    target = models.find(config.model_type).replicable_mlp
    hooks.install(
        Hook(f"vllm.model_executor.models.{target}.__init__", _build_in_vllm, _PARAMETERS)
    )


def in_sglang(config: Any) -> None:
    target = models.find(config.model_type).replicable_mlp
    parameters = (*_PARAMETERS, "reduce_results", "prefix", "parallel_group")
    hooks.install(Hook(f"sglang.srt.models.{target}.__init__", _build_in_sglang, parameters))
