"""gather on a planned model. It serves no weight."""

from collections.abc import Iterator

from kernel_routes.comm import ipc
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.planning.model import Estimate, PlannedModel


def estimate(route: str, model: PlannedModel) -> Estimate:
    return Estimate(extra_bytes=ipc.NBYTES if model.gpu and model.ranks > 1 else 0)


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    if found.extra_bytes:
        yield ipc.SPEC
