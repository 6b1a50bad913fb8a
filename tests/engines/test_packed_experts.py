"""Tiny mixtures of experts in both engines, against Transformers in FP32."""

import shutil
from pathlib import Path

import pytest
import torch

from engine_harness import agreement, moe_checkpoints
from engine_harness.launch import EngineStoppedError
from support.estimates import assert_foreseen

PROMPTS = [[5, 17, 230, 9, 41], list(range(1, 50))]
# On the mean, since a rounding may send one token to another expert. It is usually near 2^-9.
NOISE = 2**-6
LAYERS = 2
RANKS = {"vllm": "tensor_parallel_size", "sglang": "tp_size"}
EXPERT_PARALLEL = {"vllm": {"enable_expert_parallel": True}, "sglang": {"ep_size": 2}}
WITHOUT_A_GPU = dict.fromkeys(("VLLM_MLA_DISABLE", "HARNESS_MLA", "TRITON_INTERPRET"), "1")


@pytest.fixture(autouse=True)
def needs_ampere(gpu):
    if gpu and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("on a GPU, the route needs sm_80")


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


def assert_right(server, model):
    found = run(server)
    assert agreement.compare(found, moe_checkpoints.score(model, PROMPTS, found)).mean < NOISE
    return found


def assert_serves(server, model):
    """Each layer takes each step on each rank, from packed weights alone, and is right."""
    before = reports(server)
    found = assert_right(server, model)
    for old, new in zip(before, reports(server), strict=True):
        assert (new["declined"], new["kept"], new["unpacked"]) == ({}, {}, {})
        assert len(new["calls"]) == LAYERS
        assert all(new["calls"][name] > calls for name, calls in old["calls"].items())
        assert new["extra_bytes"] < 0
    return found


def test_two_ranks_serve_and_an_update_equals_a_cold_start(serve, qwen, gpu):
    """Left alone, vLLM would choose Hopper's default here, which reorders weights at each load."""
    variables = {"HARNESS_HOPPER_EXPERTS": "1"}
    with serve(qwen[0], 2, "packed-experts,packed-linear", variables=variables) as server:
        cold = assert_serves(server, qwen[0])
        assert len(reports(server)) == (1 if gpu else 2)
        assert_foreseen(server.call("reports")[0], qwen[0], 1 if gpu else 2)
        server.call("update_from_disk", qwen[1])
        assert_serves(server, qwen[1])
        server.call("update_in_session", qwen[0])
        assert assert_serves(server, qwen[0]) == cold


def test_expert_parallelism_and_what_the_workers_import(serve, qwen, engine, gpu, tmp_path):
    """`auto` adds packed-linear, so that start-up runs calibration as well as the self-check."""
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    variables = {
        "HARNESS_EXPERT_PARALLEL": "1",
        "HARNESS_FAULTS": "given-times",
        "KERNEL_ROUTES_CALIBRATE": "1",
        "KERNEL_ROUTES_SELF_CHECK": "1",
        "KERNEL_ROUTES_CACHE_DIR": str(tmp_path),
    }
    options = {"variables": variables, **EXPERT_PARALLEL[engine]}
    with serve(qwen[0], 2, "auto,packed-experts,packed-kv", **options) as server:
        assert_serves(server, qwen[0])
        workers = server.call("reports")
        assert "calibrated packed-linear" in server.log
    assert len(workers) == 2
    for worker in workers:
        assert worker["self_checks"].keys() == {"packed-linear", "packed-experts", "packed-kv"}
        imported = {module.split(".")[1] for module in worker["modules"]}
        assert "autotune" in imported
        assert imported & {"validate", "compare"} == set()


@pytest.mark.full
@pytest.mark.parametrize("family", [f for f in moe_checkpoints.FAMILIES if f != "qwen3_moe"])
def test_other_families(serve, family, tmp_path, gpu):
    model = moe_checkpoints.write(tmp_path, family, 0)
    # Not forked, since Triton reads its variable at import.
    with serve(model, variables={} if gpu else WITHOUT_A_GPU, forks=None) as server:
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


@pytest.mark.gpu
@pytest.mark.parametrize("has_backup", [False, True], ids=["discarded", "backed up"])
def test_sleep_wake_and_update(serve, qwen, engine, has_backup):
    options = {"enable_memory_saver": True, "enable_weights_cpu_backup": has_backup}
    if engine == "vllm":  # It asserts that the GPU is emptier asleep.
        options = {"enable_sleep_mode": True, "kv_cache_memory_bytes": 2 << 30}
    with serve(qwen[0], **options) as server:
        cold = assert_serves(server, qwen[0])
        for _ in range(2):
            server.call("sleep_and_wake", 1 if has_backup else 2)
            assert (run(server) == cold) == has_backup
            server.call("update_from_disk", qwen[1])
            assert_serves(server, qwen[1])
            server.call("update_in_session", qwen[0])
            assert assert_serves(server, qwen[0]) == cold


def assert_declines(server, reason):
    for report in reports(server):
        assert (report["calls"], report["extra_bytes"]) == ({}, 0)
        assert [reason in why for why in report["declined"].values()] == [True] * LAYERS


@pytest.mark.full
def test_with_lora_the_experts_stay_with_the_engine(serve, qwen, engine, gpu):
    options = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["o_proj"]}
    if engine == "sglang":
        options["lora_backend"] = "triton" if gpu else "torch_native"
    with serve(qwen[0], variables={"HARNESS_HOPPER_EXPERTS": "1"}, **options) as server:
        assert_declines(server, "LoRA")
        if gpu or engine == "sglang":  # vLLM's experts take adapters only in Triton.
            assert_right(server, qwen[0])


@pytest.mark.full
def test_a_declined_layer_gets_the_backend_that_the_engine_would_choose(serve, qwen, engine, gpu):
    variables = {"KERNEL_ROUTES_KEEP_ORIGINAL": "1"}
    with serve(qwen[0], variables=variables) as server:
        assert_declines(server, "KEEP_ORIGINAL")
        assert_right(server, qwen[0])
    if engine == "vllm" and not gpu:  # So the first test's stand-in is in effect.
        with (
            serve(qwen[0], variables=variables | {"HARNESS_HOPPER_EXPERTS": "1"}) as server,
            pytest.raises(EngineStoppedError, match="named 'flashinfer'"),
        ):
            run(server)
