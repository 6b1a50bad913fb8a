"""gather in SGLang."""

import contextvars
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.gather import model
from kernel_routes.routes.gather.model import Gather

_IS_DCP = "_kernel_routes_is_dcp"
# SGLang's all_gather calls _all_gather_into_tensor, whose hook must not decide again.
_is_declined = contextvars.ContextVar("is_declined", default=False)


def _all_gather(
    original: Callable[..., Any],
    coordinator: Any,
    input_: Tensor,
    dim: int = -1,
    output_tensor_list: list[Tensor] | None = None,
) -> Any:
    if output_tensor_list is not None or model.find(coordinator, input_) is None:
        return original(coordinator, input_, dim, output_tensor_list)
    # MLA's queries come as [heads, tokens, size].
    heads_first = getattr(coordinator, _IS_DCP, False) and input_.ndim == 3 and dim == 0
    out = model.try_gather(coordinator, input_, dim, token_dim=int(heads_first))
    if out is not None:
        return out
    token = _is_declined.set(True)
    try:
        return original(coordinator, input_, dim)
    finally:
        _is_declined.reset(token)


def _all_gather_into(
    original: Callable[..., None], coordinator: Any, output: Tensor, input: Tensor
) -> None:
    gatherer = model.find(coordinator, input)
    if gatherer and not _is_declined.get():
        fits = output.dtype == input.dtype and output.numel() == input.numel() * gatherer.size
        if fits and output.is_contiguous() and gatherer.try_gather_into([output], [input], 0):
            return
    original(coordinator, output, input)


def _gather_logits(original: Callable[..., Tensor], gatherer: Any, x: Tensor) -> Tensor:
    from sglang.srt.runtime_context import get_parallel

    out = model.try_gather(get_parallel().tp_group, x, -1)
    return original(gatherer, x) if out is None else out


_COORDINATOR = "sglang.srt.distributed.parallel_state:GroupCoordinator"
_MULTIMEM = "sglang.srt.distributed.device_communicators.triton_symm_mem_ag:MultimemAllGatherer"
HOOKS = (
    Hook(f"{_COORDINATOR}.all_gather", _all_gather, ("input_", "dim", "output_tensor_list")),
    Hook(f"{_COORDINATOR}._all_gather_into_tensor", _all_gather_into, ("output", "input")),
    Hook(f"{_MULTIMEM}.__call__", _gather_logits, ("x",)),
)


def attach(route: str, loaded: LoadedModel) -> Gather:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    groups = {"TP": parallel.tp_group}
    if parallel.attn_tp_group is not parallel.tp_group:
        groups["attention TP"] = parallel.attn_tp_group
    if parallel.dcp_enabled:
        groups["DCP"] = parallel.dcp_group
        setattr(parallel.dcp_group, _IS_DCP, True)
    return Gather(loaded, groups)
