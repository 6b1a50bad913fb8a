"""Tiny mixtures of experts in both engines, against Transformers in FP32."""

import shutil
from pathlib import Path

import pytest
import torch

from engine_harness import agreement, moe_checkpoints

PROMPTS = [[5, 17, 230, 9, 41], list(range(1, 50))]
# On the mean, since a rounding may send one token to another expert. It is usually near 2^-9.
NOISE = 2**-6
LAYERS = 2
RANKS = {"vllm": "tensor_parallel_size", "sglang": "tp_size"}
EXPERT_PARALLEL = {"vllm": {"enable_expert_parallel": True}, "sglang": {"ep_size": 2}}


@pytest.fixture(autouse=True)
def needs_hopper(gpu):
    if gpu and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("on a GPU, the route needs sm_90")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return [moe_checkpoints.write(tmp_path_factory.mktemp("moe"), "qwen3_moe", s) for s in (0, 1)]


@pytest.fixture
def serve(start, engine, gpu):
    def start_server(model, ranks=1, routes="packed-experts", **options):
        options |= {"skip_tokenizer_init": True, RANKS[engine]: 1 if gpu else ranks}
        return start(model, routes, **options)

    return start_server


def run(server):
    return [server.call("log_probabilities", [prompt], 3)[0] for prompt in PROMPTS]


def reports(server):
    return [report["routes"]["packed-experts"] for report in server.call("reports")]


def assert_serves(server, model):
    """Each layer takes each step on each rank, from packed weights alone, and is right."""
    before, found = reports(server), run(server)
    assert agreement.compare(found, moe_checkpoints.score(model, PROMPTS, found)).mean < NOISE
    for old, new in zip(before, reports(server), strict=True):
        assert (new["declined"], new["kept"], new["unpacked"]) == ({}, {}, {})
        assert len(new["calls"]) == LAYERS
        assert all(new["calls"][name] > calls for name, calls in old["calls"].items())
        assert new["extra_bytes"] < 0
    return found


def test_two_ranks_serve_and_an_update_equals_a_cold_start(serve, qwen, gpu):
    with serve(qwen[0], 2, "packed-experts,packed-linear") as server:
        cold = assert_serves(server, qwen[0])
        assert len(reports(server)) == (1 if gpu else 2)
        server.call("update_from_disk", qwen[1])
        assert_serves(server, qwen[1])
        server.call("update_in_session", qwen[0])
        assert assert_serves(server, qwen[0]) == cold


def test_expert_parallelism(serve, qwen, engine, gpu):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    variables = {"HARNESS_EXPERT_PARALLEL": "1"}
    with serve(qwen[0], 2, variables=variables, **EXPERT_PARALLEL[engine]) as server:
        assert_serves(server, qwen[0])


@pytest.mark.full
@pytest.mark.parametrize("family", [f for f in moe_checkpoints.FAMILIES if f != "qwen3_moe"])
def test_other_families(serve, family, tmp_path):
    model = moe_checkpoints.write(tmp_path, family, 0)
    with serve(model) as server:
        assert_serves(server, model)


@pytest.mark.full
def test_dummy_weights_become_real_ones_and_are_exported(serve, qwen, tmp_path):
    with serve(qwen[0], load_format="dummy") as server:
        server.call("update_from_disk", qwen[1])
        expected = assert_serves(server, qwen[1])
        server.call("export", str(tmp_path))
    shutil.copy(Path(qwen[1], "config.json"), tmp_path)
    with serve(tmp_path, load_format="sharded_state") as server:
        assert assert_serves(server, qwen[1]) == expected


@pytest.mark.full
def test_a_compiled_model_reaches_the_op_and_follows_an_update(serve, qwen, engine, tmp_path):
    if engine != "vllm":
        pytest.skip("SGLang compiles only for CUDA graphs")
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    variables["VLLM_RELOAD_MODE"] = "direct"  # The other tests reload layer by layer.
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    with serve(qwen[0], variables=variables, **options) as server:
        assert_serves(server, qwen[0])
        server.call("update_from_disk", qwen[1])
        assert_serves(server, qwen[1])


@pytest.mark.full
def test_a_declined_layer_stays_with_the_engine(serve, qwen, engine, gpu):
    if engine == "vllm" and not gpu:
        pytest.skip("vLLM's CUDA wheel lacks its own experts for the CPU")
    with serve(qwen[0], variables={"KERNEL_ROUTES_KEEP_ORIGINAL": "1"}) as server:
        found, (report,) = run(server), reports(server)
    assert agreement.compare(found, moe_checkpoints.score(qwen[0], PROMPTS, found)).mean < NOISE
    assert (report["calls"], report["extra_bytes"], len(report["declined"])) == ({}, 0, LAYERS)
