"""The QSA indexer's top k: what the engines need of it, and what exact-topk promises."""

from dataclasses import replace

import torch
from torch import Tensor

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import (
    INT,
    Family,
    Solution,
    Workloads,
    fp32,
    int32,
    third_party,
)
from kernel_routes.validate.suite.references import selection as references
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import selection
from kernel_routes.validate.trace.writer import Random


def _edge_rows(width: int, k: int) -> tuple[Tensor, Tensor]:
    """Tied, equal, rising and falling rows, then ragged ones that end in scores not to be read."""
    scores = values.normal(9, width)
    rising = torch.arange(width) / width
    scores[0] = (4 * scores[0]).round() + 0.0
    scores[1] = 1
    scores[2] = rising
    scores[3] = -rising
    lengths = values.integers([width] * 4 + [0, 1, k, k + 1, width - 3])
    return scores.where(torch.arange(width) < lengths[:, None], 1e30), lengths


def _leading(on_gpu: bool) -> Workloads:
    sizes = ((1, 2048), (8, 16384), (8, 65536), (1024, 8192)) if on_gpu else ((2, 96),)
    k, long = (512, 16384) if on_gpu else (8, 200)
    for rows, width in sizes:
        yield f"{rows}x{width}", (Random((rows, width)), values.integers([width] * rows), k)
    yield "near-equal", (10 + 0.3 * values.normal(8, long), values.integers([long] * 8), k)
    yield "edges", (*_edge_rows(4 * k, k), k)


def _offset(on_gpu: bool) -> Workloads:
    k = 512 if on_gpu else 8
    starts = values.integers([0, 3, 4 * k + 1, 9 * k, 16 * k])
    lengths = values.integers([16 * k, 5 * k, 2 * k, k - 1, 0])
    yield "packed-requests", (Random((5, 16 * k)), lengths, k, starts)


def _contract(on_gpu: bool) -> Workloads:
    sizes = ((262144, 2048), (3001, 37)) if on_gpu else ((300, 37),)
    for width, k in sizes:
        scores, lengths = _edge_rows(width, k)
        specials = torch.tensor([float("nan"), -float("inf"), -0.0, 0.0])
        scores[4] = specials[torch.arange(width) % 4]
        lengths[4] = width
        scores[7, 0] = float("nan")
        scores[7, 1] = -float("inf")
        scores[8, 9] = float("inf")
        starts = values.integers([0, 0, 0, 0, 0, 0, 5, 0, 3])
        yield f"{k}-of-{width}", (scores, lengths, k, starts)


def _policy(**row_inputs: str) -> dict[str, object]:
    """Attention needs only the right scores. The stock kernels promise no order and no repeat."""
    indices = {"ties": "any", "ordered": False, "scores": "score", **row_inputs}
    diagnostic = {"outputs": {"indices": {"ties": "reference"}}, "repeatable": True}
    return {"outputs": {"indices": indices}, "repeatable": False, "diagnostic": diagnostic}


_EXACT = Solution("exact", selection.exact)
_SGLANG = third_party("sglang", selection.sglang_topk, "sglang")
LEADING = Family(
    "qsa_topk",
    "topk",
    "The indices of the topk largest of score[row, :length], padded with -1.",
    inputs={"score": fp32("rows width"), "lengths": int32("rows"), "topk": INT},
    outputs={"indices": int32("rows k")},
    output_axes=lambda inputs: {"k": inputs["topk"]},
    reference=references.leading_topk,
    policy=_policy(lengths="lengths"),
    solutions=(_EXACT, _SGLANG, third_party("vllm", selection.vllm_topk, "vllm")),
    workloads=_leading,
    sites=(
        Site(
            "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer:_topk",
            names={"score": "logits", "lengths": "visible_blocks", "topk": "token_topk"},
        ),
        Site("sglang.kernels.ops.attention.fast_topk:fast_topk"),
    ),
)
OFFSET = replace(
    LEADING,
    name="qsa_topk_offset",
    description="The same for rows that begin at row_starts, from which the indices count.",
    inputs={**LEADING.inputs, "row_starts": int32("rows")},
    reference=references.offset_topk,
    policy=_policy(lengths="lengths", starts="row_starts"),
    solutions=(_EXACT, _SGLANG),
    workloads=_offset,
)
CONTRACT = replace(
    OFFSET,
    name="exact_topk",
    description="The same for any k, in ascending order. The lower index wins, and NaN ranks last.",
    policy={"outputs": {"indices": {"ties": "reference"}}},
    solutions=(_EXACT,),
    workloads=_contract,
)
FAMILIES = (LEADING, OFFSET, CONTRACT)
