"""Makes chains of SGLang's n-gram drafts, for attention that is only causal.

Even at a breadth of 1 a draft can be a tree: each suffix that matches adds a branch, and padding
hangs from the root. Any draft is a valid one, so reordering it changes no output.
"""

from collections.abc import Callable
from typing import Any

import torch

from kernel_routes.engines.hooks import Hook


def as_chains(drafts: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Puts each longest branch first. `masks[i, j]` marks token j of draft i and its ancestors."""
    deepest = masks.sum(2).argmax(1)
    is_on_branch = masks[torch.arange(len(masks), device="cpu"), deepest]
    return drafts.gather(1, is_on_branch.argsort(dim=1, descending=True, stable=True))


def _prepare_drafts(original: Callable[..., Any], worker: Any, batch: Any) -> Any:
    drafts, masks = map(torch.from_numpy, original(worker, batch))
    tokens = worker.draft_token_num
    masks = masks.view(-1, tokens, tokens)
    chains = as_chains(drafts.view(-1, tokens), masks)
    return chains.flatten().numpy(), torch.ones_like(masks).tril().flatten().numpy()


HOOK = Hook(
    "sglang.srt.speculative.ngram_worker:NGRAMWorker._prepare_draft_tokens",
    _prepare_drafts,
    ("batch",),
)
