"""Each engine's own Kimi-K3 layer at TP 2, in two processes on the CPU."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine_harness import settings
from engine_harness.layers.kimi.model import CONFIG, RANKS, checkpoint, gaussian
from engine_harness.process import EngineProcess
from support.tensors import assert_same_bits, exact_linear, relative_error

ROUTES = "gather,shard-projections"


@pytest.fixture(scope="module")
def call(engine, forks, tiny, tmp_path_factory):
    """Calls a method on both ranks at once."""
    arguments = settings.small_server(engine, gpu=False)
    arguments["store"] = (tmp_path_factory.mktemp("kimi") / "store").as_uri()
    variables = {"KERNEL_ROUTES": ROUTES, "CUDA_VISIBLE_DEVICES": ""}
    variables["SGLANG_NCCL_SO_PATH"] = os.devnull  # Given NCCL, SGLang would look for a GPU.
    with ThreadPoolExecutor(RANKS) as pool, contextlib.ExitStack() as stack:
        ranks = [
            EngineProcess(
                engine,
                tiny,
                arguments | {"rank": i},
                variables,
                gpu=False,
                layers="kimi",
                forks=forks,
            )
            for i in range(RANKS)
        ]
        for rank in ranks:
            stack.enter_context(rank)
        yield lambda *args, **kwargs: list(pool.map(lambda r: r.call(*args, **kwargs), ranks))


def assert_matches(found, stock, seed, tokens, config=CONFIG):
    q, kv, gate, down, router = checkpoint(config, seed).values()
    for rank, outputs in enumerate(found):
        weights = {"latent": torch.cat([q, kv]), "down": down, "router": router}
        weights["gate"] = gate.chunk(RANKS)[rank]
        assert outputs.keys() == stock[rank].keys() >= {"latent", "down", "router"}
        for name, (dtype, values) in outputs.items():
            out = torch.from_numpy(values)
            stock_dtype, expected = stock[rank][name]
            assert dtype == stock_dtype
            assert relative_error(out, torch.from_numpy(expected).double()) < 2**-10
            assert relative_error(out, exact_linear(gaussian("x", tokens), weights[name])) < 2**-8
            if name != "gate":
                assert_same_bits(out, torch.from_numpy(found[0][name][1]))


@pytest.mark.parametrize("has_gate", [True, False])
def test_each_rank_holds_half_and_matches_the_unsharded_layer(call, engine, has_gate):
    cases = [(0, 1), (1, 8), (1, 20)]  # Seed 1 is an update. 20 rows take the standard collective.
    whole = call("start", "off", mla_use_output_gate=has_gate)[0]
    stock = [call("run", *case) for case in cases]
    sizes = call("start", ROUTES, mla_use_output_gate=has_gate)
    for case, expected in zip(cases, stock, strict=True):
        assert_matches(call("run", *case), expected, *case)

    halves = [rows * CONFIG["hidden_size"] for rows in (16, 64, 136)]
    for held, report in zip(sizes, call("report"), strict=True):
        assert (
            sorted(whole[name] - held[name] for name in whole if whole[name] != held[name])
            == halves
        )
        found = report["shard-projections"]
        assert (list(found["calls"].values()), found["declined"]) == ([3, 3, 3], {})
        assert found["extra_bytes"] == -sum(halves)
        assert list(report["gather"]["calls"].values()) == [4]  # The latent and the pair, twice.
    if engine == "vllm":  # SGLang's router is FP32 only on a GPU.
        assert stock[0][0]["router"][0] == "torch.float32"


def test_a_width_that_the_ranks_cannot_share_stays_whole(call):
    call("start", "off", q_lora_rank=97, num_experts=15)
    stock = call("run", 0, 2)
    call("start", ROUTES, q_lora_rank=97, num_experts=15)
    assert_matches(call("run", 0, 2), stock, 0, 2, CONFIG | {"q_lora_rank": 97, "num_experts": 15})
    found = call("report")[0]["shard-projections"]
    assert list(found["calls"].values()) == [1]
    assert sorted(found["declined"].values()) == [
        f"2 ranks cannot share its {rows} rows equally" for rows in (137, 15)
    ]


def test_sglangs_dcp_queries_are_chosen_by_their_tokens(call, engine):
    if engine != "sglang":
        pytest.skip("vLLM's queries have their tokens first")
    call("start", ROUTES)
    for heads, tokens, ours in ((12, 1, 1), (6, 64, 0)):
        assert call("gather_queries", heads, tokens) == [([0] * heads + [1] * heads, ours)] * 2
