"""The gather route over an engine's process groups, the same way in both engines."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.comm.gatherer import B12X, Gatherer
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.ops import all_gather
from kernel_routes.ops import gather as gather_op

_ATTRIBUTE = "_kernel_routes_gatherer"


def find(coordinator: Any, x: Tensor) -> Gatherer | None:
    gatherer: Gatherer | None = getattr(coordinator, _ATTRIBUTE, {}).get(x.device.type)
    return gatherer


def try_gather(coordinator: Any, x: Tensor, dim: int, token_dim: int = 0) -> Tensor | None:
    """The result, or None if this call is the engine's."""
    gatherer = find(coordinator, x)
    if gatherer is None or not -x.ndim <= dim < x.ndim:
        return None
    if torch.compiler.is_compiling():  # The op chooses by size at run time.
        return all_gather(x, coordinator.device_group, dim)
    outputs = gatherer.try_gather([x], dim, token_dim)
    return outputs[0] if outputs else None


class Gather:
    def __init__(self, loaded: LoadedModel, coordinators: Mapping[str, Any]) -> None:
        """Groups share their transports only if they have the same ranks in the same order."""
        device = loaded.device
        self._groups: dict[tuple[int, ...], tuple[list[str], Gatherer]] = {}
        for name, coordinator in coordinators.items():
            if coordinator is None or coordinator.world_size == 1:
                continue
            ranks = tuple(coordinator.ranks)
            if ranks not in self._groups:
                self._groups[ranks] = [], Gatherer(coordinator.cpu_group, device)
            names, gatherer = self._groups[ranks]
            names.append(name)
            setattr(coordinator, _ATTRIBUTE, {device.type: gatherer})
            connection = gather_op.Connection(gatherer, coordinator.all_gather)
            gather_op.attach(coordinator.device_group, device, connection)
            reason = gatherer.unavailable().get(B12X)
            if reason and envs.USE_B12X.is_set():
                loaded.log.warning("%s is set, but %s.", envs.USE_B12X.name, reason)

    def report(self) -> RouteReport:
        calls: dict[str, int] = {}
        declined: dict[str, str] = {}
        notes = []
        nbytes = 0
        for names, gatherer in self._groups.values():
            label = " and ".join(names)
            calls |= {f"{label}, by {name}": count for name, count in gatherer.calls.items()}
            declined |= {f"{label}, by {name}": why for name, why in gatherer.unavailable().items()}
            nbytes += sum(transport.nbytes for transport in gatherer.transports.values())
            fast = " or ".join(gatherer.transports) or "the engine's collective"
            notes.append(f"{label}: up to {gatherer.max_tokens} rows go by {fast}")
        return RouteReport(calls, declined, nbytes, tuple(notes))
