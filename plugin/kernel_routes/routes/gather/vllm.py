"""gather in vLLM."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.gather import model
from kernel_routes.routes.gather.model import Gather


def _all_gather(
    original: Callable[..., Tensor], coordinator: Any, input_: Tensor, dim: int
) -> Tensor:
    out = model.try_gather(coordinator, input_, dim)
    return original(coordinator, input_, dim) if out is None else out


# Both devices pass here, inside vLLM's own custom op.
_TARGET = "vllm.distributed.parallel_state:GroupCoordinator._all_gather_out_place"
HOOKS = (Hook(_TARGET, _all_gather, ("input_", "dim")),)


def attach(route: str, loaded: LoadedModel) -> Gather:
    from vllm.distributed import get_dcp_group, get_tp_group

    return Gather(loaded, {"TP": get_tp_group(), "DCP": get_dcp_group()})
