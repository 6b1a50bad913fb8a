"""exact-topk in SGLang."""

from collections.abc import Callable, Iterator

from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.exact_topk import model
from kernel_routes.routes.exact_topk.model import ExactTopk

Original = Callable[..., Tensor]


def _fast_topk(
    original: Original, score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    out = model.try_topk(score, lengths, topk, row_starts)
    return original(score, lengths, topk, row_starts) if out is None else out


def _qsa_fast_topk(
    original: Original, logits: Tensor, row_starts: Tensor, row_ends: Tensor, topk: int
) -> Tensor:
    lengths = (row_ends - row_starts).to(logits.device)
    starts = row_starts.to(logits.device)
    out = model.try_topk(logits, lengths, topk, starts)
    return original(logits, row_starts, row_ends, topk) if out is None else out


_QSA = "sglang.srt.layers.attention.qsa"
HOOKS = (
    # Decode at k = 512 imports this when it first runs.
    Hook(
        "sglang.kernels.ops.attention.fast_topk:fast_topk",
        _fast_topk,
        ("score", "lengths", "topk", "row_starts"),
        is_imported_late=True,
    ),
    # The rest, invariant mode included. Each module holds its own reference to the function.
    *(
        Hook(
            f"{_QSA}.{module}:qsa_fast_topk",
            _qsa_fast_topk,
            ("logits", "row_starts", "row_ends", "topk"),
        )
        for module in ("qsa_indexer", "metadata")
    ),
)


def _k_by_indexer(loaded: LoadedModel) -> dict[str, int]:
    from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

    modules = loaded.model.named_modules()
    return {n: m.block_topk for n, m in modules if isinstance(m, QSAIndexer)}


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(_k_by_indexer(loaded))


def attach(route: str, loaded: LoadedModel) -> ExactTopk:
    return ExactTopk(loaded, _k_by_indexer(loaded))
