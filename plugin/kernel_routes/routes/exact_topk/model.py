"""The exact-topk route over a model's QSA indexers, the same way in both engines."""

import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.kernels.attention.runtime import preload_topk
from kernel_routes.ops import topk
from kernel_routes.ops.exact_topk import MOST_K, topk_into
from kernel_routes.routes.exact_topk.self_tests import selections

# The call sites are functions, which know no layer: the route serves them all while it lives.
_running: "weakref.WeakValueDictionary[str, ExactTopk]" = weakref.WeakValueDictionary()


def self_tests(k_by_indexer: Mapping[str, int]) -> Iterator[SelfTest]:
    return (SelfTest(selections, (k,)) for k in k_by_indexer.values() if k <= MOST_K)


class ExactTopk:
    def __init__(self, loaded: LoadedModel, k_by_indexer: Mapping[str, int]) -> None:
        too_wide = f"it selects over {MOST_K} blocks"
        self._declined = {name: too_wide for name, k in k_by_indexer.items() if k > MOST_K}
        self._indexers = len(k_by_indexer) - len(self._declined)
        self.calls = 0
        if self._indexers:
            _running["route"] = self
            if loaded.device.type == "cuda":
                preload_topk(loaded.device.index)

    def report(self) -> RouteReport:
        calls = {f"{self._indexers} QSA indexers": self.calls} if self._indexers else {}
        return RouteReport(calls, dict(self._declined), 0)


def try_topk(
    scores: Tensor, lengths: Tensor, k: int, starts: Tensor | None, out: Tensor | None = None
) -> Tensor | None:
    """The result, in `out` if that is given; or None if this call is the engine's."""
    route = _running.get("route")
    if route is None or k > MOST_K:
        return None
    scores = scores.float()
    if not torch.compiler.is_compiling():
        route.calls += 1
        if out is not None:
            topk_into(out, scores, lengths, starts)
            return out
    found = topk(scores, lengths, k, starts)
    return found if out is None else out.copy_(found)
