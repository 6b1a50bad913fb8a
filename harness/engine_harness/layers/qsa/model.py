"""A QSA indexer of Qwen3.8-Flash-Next, built by an engine and run from its scoring to its top k."""

import os
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine_harness.attaching import attach
from engine_harness.layers.gated.model import DEVICE
from kernel_routes.engines.session import Session

HEADS, HEAD_SIZE, PAGE, RATIO = 4, 64, 64, 4
LENGTHS = (2200, 300)  # Blocks that each query sees.
PAGES = -(-max(LENGTHS) // PAGE)


def inputs() -> tuple[Tensor, Tensor]:
    """Queries and keys of small integers, so that scores are exact and often tied."""
    generator = torch.Generator().manual_seed(0)
    shapes = (len(LENGTHS), HEADS, HEAD_SIZE), (PAGES * PAGE, HEAD_SIZE)
    queries, keys = (torch.randint(-1, 2, shape, generator=generator) for shape in shapes)
    return queries.bfloat16(), keys.bfloat16()


def _vllm(config: Any, queries: Tensor, keys: Tensor, pages: Tensor, lengths: Tensor) -> Any:
    from vllm.models.qwen4_exp.nvidia import qsa_indexer
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer as ops

    # Its constructor needs a whole attention layer, and its forward only passes these on.
    indexer = qsa_indexer.QSAIndexer.__new__(qsa_indexer.QSAIndexer)
    nn.Module.__init__(indexer)
    indexer.token_topk = config.indexer_budget
    indexer.compress_ratio = RATIO
    indexer.weight = nn.Parameter(queries, requires_grad=False)
    sizes = (config.indexer_budget, RATIO)
    cache = keys.view(PAGES, PAGE, 1, HEAD_SIZE)
    if DEVICE.type == "cpu":  # Triton's interpreter has no BF16.
        queries, cache = queries.half(), cache.half()

    def select() -> list[Tensor]:
        shape = len(queries), config.indexer_budget // RATIO
        decode, prefill = (lengths.new_empty(shape) for _ in range(2))
        starts = torch.arange(len(queries) + 1, dtype=torch.int32, device=DEVICE)
        ops.qsa_select_paged_decode(queries, cache, pages, lengths, *sizes, 1, decode)
        ops.qsa_select_paged_prefill(
            queries, cache, pages, starts, lengths, *sizes, 1, prefill, RATIO * len(keys)
        )
        return [decode, prefill]

    return indexer, select


def _sglang(config: Any, queries: Tensor, keys: Tensor, pages: Tensor, lengths: Tensor) -> Any:
    from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

    with DEVICE:
        indexer = QSAIndexer(config, 0, rotary_emb=SimpleNamespace(rotary_dim=HEAD_SIZE))
    cache = keys.view(PAGES, PAGE, 1, HEAD_SIZE)
    tokens = RATIO * lengths

    def select() -> list[Tensor]:
        ends = (tokens - 1, tokens)
        return [
            indexer.select_decode_tokens(
                queries, cache, pages, lengths, len(keys), *ends, defer_expansion=True
            ),
            indexer.select_prefill_tokens(
                queries, keys[:, None], 0 * lengths, lengths, *ends, defer_expansion=True
            ),
        ]

    return indexer, select


@torch.no_grad()
def run(engine: str, routes: str, k: int) -> tuple[list[np.ndarray], dict[str, Any]]:
    """The blocks that decode and prefill select, and the report."""
    os.environ["KERNEL_ROUTES"] = routes
    config = SimpleNamespace(
        hidden_size=64,
        indexer_n_heads=HEADS,
        indexer_kv_heads=1,
        indexer_head_dim=HEAD_SIZE,
        indexer_budget=k * RATIO,
        indexer_compress_ratio=RATIO,
    )
    pages = torch.arange(PAGES, dtype=torch.int32).repeat(len(LENGTHS), 1)
    tensors = (*inputs(), pages, torch.tensor(LENGTHS, dtype=torch.int32))
    build = _vllm if engine == "vllm" else _sglang
    indexer, select = build(config, *(tensor.to(DEVICE) for tensor in tensors))
    session = Session(indexer, engine, DEVICE, 0, None)
    attach(session, indexer)
    return [out.cpu().numpy() for out in select()], session.snapshot()["routes"]
