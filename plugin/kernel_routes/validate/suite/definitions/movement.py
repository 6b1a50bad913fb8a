"""The weight formats, the sum of shards, and the collectives as one rank sees them."""

from dataclasses import replace

import torch

from kernel_routes.formats import fp13
from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import (
    Family,
    Solution,
    Workloads,
    bf16,
    fp32,
)
from kernel_routes.validate.suite.references import movement as references
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import movement
from kernel_routes.validate.trace.writer import Random

_SAME_BITS = {"exact": True, "non_finite": True}
_ROUNDED = {"outputs": {"out": {"rtol": 2**-7, "rms_tol": 1e-6}}}
_GROUPS = (
    "vllm.distributed.parallel_state:GroupCoordinator",
    "sglang.srt.distributed.parallel_state:GroupCoordinator",
)


def _finite_weights(on_gpu: bool) -> Workloads:
    yield "gaussian", (Random((2048, 4096) if on_gpu else (32, 128), 0.02),)
    yield "ragged-escapes", (values.with_escapes(37, 200),)


def _any_weights(on_gpu: bool) -> Workloads:
    yield from _finite_weights(on_gpu)
    patterns = torch.arange(-(2**15), 2**15, 1 if on_gpu else 64).short()
    yield "bit-patterns", (patterns.view(torch.bfloat16).view(-1, 128),)


def _parts(on_gpu: bool) -> Workloads:
    for shards, width in ((8, 4096 if on_gpu else 64), (2, 37)):
        yield f"{shards}x{width}", (Random((shards, 3, width)), Random((width,)))


def _partial(on_gpu: bool) -> Workloads:
    width = 4096 if on_gpu else 37
    yield str(width), (Random((3, width)), Random((width,)))


def _latent(on_gpu: bool) -> Workloads:
    yield "kimi-k3-tp16", (Random((3, 132)),)


def _routed_pair(on_gpu: bool) -> Workloads:
    yield "kimi-k3-tp8", (Random((3, 448)), Random((3, 112)))


PACKED = Family(
    "packed_round_trip",
    "format",
    "A weight comes back from the packed format bit for bit.",
    inputs={"weight": bf16("N K")},
    outputs={"out": bf16("N K")},
    reference=references.unchanged,
    policy={"outputs": {"out": _SAME_BITS}},
    solutions=(Solution("pack", movement.packed), Solution("repack", movement.repacked)),
    workloads=_any_weights,
)
FP13 = replace(
    PACKED,
    name="fp13_round_trip",
    description="A weight comes back from FP13 within the format's bound.",
    policy={"outputs": {"out": {"atol": fp13.MAX_ERROR}}},
    solutions=(Solution("pack", movement.fp13),),
    workloads=_finite_weights,
)
JOIN = Family(
    "join_partials",
    "reduction",
    "The sum of every shard's FP32 result and a bias, rounded once.",
    inputs={"parts": fp32("shards tokens N"), "bias": bf16("N")},
    outputs={"out": bf16("tokens N")},
    reference=references.sum_of_parts,
    policy=_ROUNDED,
    solutions=(Solution("tree", movement.join_partials),),
    workloads=_parts,
)
ALL_REDUCE = replace(
    JOIN,
    name="all_reduce_one_rank",
    description="The same across a process group of one.",
    inputs={"partial": fp32("tokens N"), "bias": bf16("N")},
    reference=references.sum_over_one_rank,
    solutions=(
        Solution("all_reduce", movement.all_reduce),
        Solution("reduce_scatter", movement.reduce_scatter),
    ),
    workloads=_partial,
    sites=tuple(Site(f"{group}.all_reduce", {"partial": "input_"}) for group in _GROUPS),
)
ALL_GATHER = Family(
    "all_gather_one_rank",
    "collective",
    "An all-gather in a process group of one.",
    inputs={"input_": bf16("tokens N")},
    outputs={"out": bf16("tokens N")},
    reference=references.unchanged,
    policy={"outputs": {"out": _SAME_BITS}},
    solutions=(Solution("gather", movement.all_gather),),
    workloads=_latent,
    sites=tuple(Site(f"{group}.all_gather") for group in _GROUPS),
)
ALL_GATHER_PAIR = Family(
    "all_gather_pair_one_rank",
    "collective",
    "An all-gather of two tensors of different types, in a process group of one.",
    inputs={"a": bf16("tokens N_a"), "b": fp32("tokens N_b")},
    outputs={"first": bf16("tokens N_a"), "second": fp32("tokens N_b")},
    reference=references.both_unchanged,
    policy={"outputs": {"first": _SAME_BITS, "second": _SAME_BITS}},
    solutions=(Solution("gather", movement.all_gather_pair),),
    workloads=_routed_pair,
)
FAMILIES = (PACKED, FP13, JOIN, ALL_REDUCE, ALL_GATHER, ALL_GATHER_PAIR)
