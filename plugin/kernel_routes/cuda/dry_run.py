"""Lists the kernels that preparing a launch would load, on a GPU that need not be there.

The launchers run as they do in a server. The GPU has a negative index, and holds the meta tensors.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.tiles import Gpu


@dataclass(frozen=True)
class DryRun:
    gpu: Gpu
    kernels: set[KernelSpec] = field(default_factory=set)


# An index is never used twice, since GPUs and kernels are cached by it.
BY_INDEX: dict[int, DryRun] = {}
CURRENT_INDEX = contextvars.ContextVar[int | None]("dry_run_gpu", default=None)


@contextlib.contextmanager
def on(gpu: Gpu) -> Iterator[set[KernelSpec]]:
    index = -1 - len(BY_INDEX)
    BY_INDEX[index] = DryRun(gpu)
    token = CURRENT_INDEX.set(index)
    try:
        yield BY_INDEX[index].kernels
    finally:
        CURRENT_INDEX.reset(token)
