"""Equal bits on a GPU, at real shapes and lengths, under CUDA graphs and with a full cache."""

import random
import re

import pytest
import torch

from engine_harness import checkpoints
from kernel_routes.transformers import patch
from support.tensors import assert_same_bits

pytest.importorskip("transformers")

from support.on_policy import (
    SIZES,
    assert_every_layer_ran,
    assert_matches,
    load,
    prompts_of,
    step_and_push,
)

pytestmark = [pytest.mark.gpu, pytest.mark.full]

WHOLE_SIZES = {
    "Qwen3-4B": checkpoints.QWEN3_4B,
    "Qwen3-30B-A3B": checkpoints.QWEN3_30B_A3B | {"num_hidden_layers": 4},
}
LONG_SIZE = SIZES["qwen3"] | {"num_attention_heads": 8, "max_position_embeddings": 17408}
LONG_SIZE |= {"hidden_size": 1024, "intermediate_size": 1024}  # Wide enough to be packed.
# Left alone, SGLang admits so few requests that it seldom has to retract one.
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "37"}
BLOCK_TOKENS = 32
PREFILL_GRAPH_TOKENS = 64


def limits(engine, *, length, requests, cache_tokens):
    """A server's arguments, with one graph for a full batch of decode and one for prefill."""
    if engine == "vllm":
        return {
            "max_model_len": length,
            "max_num_seqs": requests,
            "kv_cache_memory_bytes": 1 << 29,
            "num_gpu_blocks_override": cache_tokens // BLOCK_TOKENS,
            "compilation_config": {"cudagraph_capture_sizes": [requests, PREFILL_GRAPH_TOKENS]},
            "disable_log_stats": False,
        }
    return {
        "context_length": length,
        "max_running_requests": requests,
        "max_total_tokens": cache_tokens,
        "mem_fraction_static": 0.95,
        "cuda_graph_bs_decode": [requests],
        "cuda_graph_bs_prefill": [PREFILL_GRAPH_TOKENS],
        "disable_prefill_cuda_graph": False,
    }


def unrelated_prompts(count, length):
    return [random.Random(1 + i).choices(range(1000), k=length) for i in range(count)]


def preemptions(server, engine):
    if engine == "vllm":
        return server.call("counters")["vllm:num_preemptions"]
    return sum(map(int, re.findall(r"#retracted_reqs: (\d+)", server.log)))


def prefix_hits(server, engine):
    if engine == "vllm":
        return server.call("counters")["vllm:prefix_cache_hits"]
    return sum(map(int, re.findall(r"#cached-token: (\d+)", server.log)))


@pytest.mark.parametrize("shape", WHOLE_SIZES)
def test_4096_tokens_at_a_real_shape_through_three_updates(serve, engine, shape, tmp_path):
    folder = checkpoints.write_qwen(tmp_path / "first", WHOLE_SIZES[shape], 0, "cuda")
    torch.cuda.empty_cache()
    # Fewer places than prompts, so that prefill and decode share batches.
    options = limits(engine, length=1024, requests=24, cache_tokens=3072)
    with serve(folder, variables=RETRACTING, chunk=512, **options) as server:
        model = patch(load(folder, "cuda"), engine)
        # The first are long enough to be chunked, and for their steps to take the prefill kernel.
        prompts = [*unrelated_prompts(2, 850), *prompts_of(*range(5, 365, 12))]
        for step in range(4):
            preemptions_before = preemptions(server, engine)
            hits_before = prefix_hits(server, engine)
            with torch.no_grad():
                assert_matches(server, model, prompts, 128)
            assert preemptions(server, engine) > preemptions_before
            assert prefix_hits(server, engine) > hits_before
            if step < 3:
                batch, scores = assert_matches(server, model, prompts[2:6], 8)
                step_and_push(server, model, batch, scores, tmp_path / "next")
        assert_every_layer_ran(server, 1, "packed-linear", "packed-kv")


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return checkpoints.write_qwen(tmp_path_factory.mktemp("long"), LONG_SIZE, 0)


@pytest.fixture(scope="class", params=["off", "sm_80", "sm_89"])
def server(request, serve, engine, folder):
    variables = RETRACTING | {"KERNEL_ROUTES_FORCE_ARCH": request.param}
    # vLLM has two kinds of graph for prefill, and chooses by the model's sizes.
    variables["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0" if request.param == "off" else "1"
    options = limits(engine, length=17408, requests=4, cache_tokens=19200)
    with serve(folder, variables=variables, chunk=2000, **options) as server:
        yield server


class TestEachArchitecture:
    """The trainer keeps this GPU's own kernels, whichever the server is made to take."""

    @pytest.fixture
    def model(self, folder, engine):
        return patch(load(folder, "cuda"), engine).requires_grad_(False)

    def test_prompts_that_fit_a_graph(self, server, model):
        batch, scores = assert_matches(server, model, prompts_of(4, 41), 16)
        served = server.call("score", batch.input_ids[1].tolist())
        assert_same_bits(torch.tensor(served), scores[1].cpu())

    def test_top_k_and_top_p(self, server, model):
        for sampling in ({}, {"top_k": 20}, {"top_p": 0.8}, {"top_k": 50, "top_p": 0.6}):
            assert_matches(server, model, prompts_of(4, 41, 90), 16, 0.7, **sampling)

    def test_long_sequences(self, server, model, engine):
        hits_before = prefix_hits(server, engine)
        assert_matches(server, model, prompts_of(5, 16300, 16700), 128)
        assert prefix_hits(server, engine) > hits_before + 8192

    def test_a_cache_that_runs_out(self, server, model, engine):
        preemptions_before = preemptions(server, engine)
        # These prompts fit in the cache together, and their answers do not.
        assert_matches(server, model, unrelated_prompts(4, 4700), 256)
        assert preemptions(server, engine) > preemptions_before
        assert_every_layer_ran(server, 1, "packed-linear", "packed-kv")
