"""Real servers' sampled log-probabilities against a patched trainer's, bit for bit."""

import json
import random
import re
import subprocess
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from engine_harness import checkpoints, seeded_weights, settings
from engine_harness.http_server import HttpServer
from engine_harness.launch import EngineStoppedError, find_python
from engine_harness.rollouts import Rollouts
from kernel_routes.layers import fingerprints
from kernel_routes.transformers import first_difference, patch, server_weights, token_logprobs
from support.tensors import assert_same_bits

transformers = pytest.importorskip("transformers")

from support.trainers import with_checkpointing, with_lora

_SIZE = checkpoints.TINY | {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 128}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 24}
# The root of its hidden size is no BF16 number, and its two layers differ in window and RoPE.
_GEMMA3 = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "hidden_size": 384}
_GEMMA3 |= {"head_dim": 256, "query_pre_attn_scalar": 168, "tie_word_embeddings": True}
_GEMMA3 |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SIZES = {
    "gemma3": _SIZE | _GEMMA3,
    "llama": _SIZE | checkpoints.LLAMA | {"head_dim": 64, "rope_parameters": _LLAMA3_ROPE},
    "mistral": _SIZE | _MISTRAL,
    "qwen2": _SIZE | {"head_dim": 64},
    "qwen3": _SIZE | checkpoints.QWEN3 | {"tie_word_embeddings": True},
    "qwen3_moe": _SIZE | checkpoints.QWEN3_MOE | {"num_experts_per_tok": 4, "norm_topk_prob": True},
}
_AS_QWEN3 = {"architectures": ["Qwen3ForCausalLM"]}
_PATHS = {"vllm": ("disk", "tensors", "model"), "sglang": ("disk", "tensors", "bucket")}
WHOLE_SIZES = {
    "Qwen3-4B": checkpoints.QWEN3_4B,
    "Qwen3-30B-A3B": checkpoints.QWEN3_30B_A3B | {"num_hidden_layers": 4},
}


@pytest.fixture(scope="module")
def place(gpu):
    return "cuda" if gpu else "cpu"


@pytest.fixture(scope="module")
def serve(start, engine, gpu):
    def start_server(model, ranks=1, routes="on-policy", variables=(), chunk=32, **options):
        """With prefix caching, and prompts that are cut into chunks."""
        ranks, variables = 1 if gpu else ranks, {"HARNESS_EXPERT_PARALLEL": "1", **dict(variables)}
        whole_experts = options.pop("whole_experts", False)
        if engine == "vllm":
            usual = {"tensor_parallel_size": ranks, "enable_expert_parallel": whole_experts}
            usual |= {"enable_prefix_caching": True, "max_num_batched_tokens": chunk}
            usual |= {"logprobs_mode": "processed_logprobs", "block_size": 32}
        else:
            usual = {"tp_size": ranks, "ep_size": ranks if whole_experts else 1}
            usual |= {"disable_radix_cache": False, "chunked_prefill_size": chunk}
            usual |= {"page_size": 16} if gpu else {}  # There, the server names Triton attention.
        return start(model, routes, variables, skip_tokenizer_init=True, **usual | options)

    return start_server


def load(folder, place):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model.to(place)


def prompts_of(*lengths):
    """They share their starts, which a prefix cache finds."""
    generator = random.Random(0)
    shared = generator.choices(range(1000), k=max(lengths))
    return [shared[: length - 3] + generator.choices(range(1000), k=3) for length in lengths]


def assert_matches(server, model, prompts, tokens, temperature=1.0, **sampling):
    batch = Rollouts.sample(server, prompts, tokens, temperature, model.device, **sampling)
    scores = token_logprobs(model, batch.input_ids, batch.attention_mask, temperature, **sampling)
    assert (batch.differing(scores), len(batch.logprobs)) == (0, len(prompts) * tokens)
    return batch, scores


def assert_stock_differs(folder, batch):
    with torch.no_grad():
        logits = load(folder, batch.input_ids.device)(batch.input_ids).logits[:, :-1]
    scores = torch.stack(
        [
            row.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            for row, ids in zip(logits, batch.input_ids, strict=True)
        ]
    )
    assert batch.differing(scores) > len(batch.logprobs) / 2
    assert (scores[batch.is_sampled] - batch.logprobs).abs().mean() < 0.1


def assert_every_layer_ran(server, ranks, *routes):
    reports = server.call("reports")
    assert len(reports) == ranks
    for report in reports:
        assert set(report["routes"]) >= {"on-policy", "norm-activation", *routes}
        for name, found in report["routes"].items():
            assert all(found["calls"].values()), (name, found["calls"])
        assert sum("self_attn" in name for name in report["routes"]["on-policy"]["calls"]) > 1
    return reports


def collectives_of(server, model, prompt):
    """In one step. Each of the two layers has two sums, and the embedding has an all-reduce."""
    server.call("sample", [[7]], 1)  # In their first step, the ranks agree on the overflow pool.
    before = Counter(server.call("reports")[0]["collectives"])
    assert_matches(server, model, [prompt], 1)
    return Counter(server.call("reports")[0]["collectives"]) - before


def assert_differences_are_found(server, model, folder):
    server.call("sample", [list(range(40))], 2)
    assert first_difference(model, folder) is None
    ranks, broken = len(list(folder.glob("rank-*"))), 0
    for name, parameter in model.named_parameters():
        if name.startswith(("model.layers.0", "model.embed_tokens")) or name.endswith("bias"):
            continue
        saved = parameter.detach().clone()
        # In the rows that the last rank holds.
        parameter.data[-(len(parameter) // 2) :] *= 1.5
        found = first_difference(model, folder)
        parameter.data.copy_(saved)
        assert found.op == name.rpartition(".")[0]
        assert found.rank == (
            ranks - 1
            if found.op.endswith(("k_proj", "v_proj", "q_proj", "gate_proj", "up_proj"))
            else 0
        )
        broken += 1
    assert broken >= 10
    # And every op of the trainer's had a fingerprint to be compared with.
    points = set()
    stop = fingerprints.watch(model, lambda name, _: points.add(name))
    token_logprobs(model, torch.ones(1, 2, dtype=torch.int64, device=model.device))
    stop()
    step = json.loads(fingerprints.file_of(folder, 0).read_text().splitlines()[0])
    assert points == set(step["points"])


def step_and_push(server, model, batch, scores, folder):
    before = model.lm_head.weight.detach().clone()
    scores[batch.is_sampled].mean().backward()
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad.sign(), alpha=1e-3)
    model.zero_grad()
    assert not torch.equal(model.lm_head.weight, before)
    model.save_pretrained(folder)
    server.call("push", str(folder), "disk")


def perturb(model):
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=5e-3)


def write_tensors(folder, model, tensors=None):
    """By default its state dict: with fused experts, and a tied weight under both names."""
    model.config.save_pretrained(folder)
    tensors = model.state_dict() if tensors is None else tensors
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "qwen3_moe",
        pytest.param("llama", marks=pytest.mark.full),
        pytest.param("gemma3", marks=pytest.mark.full),
    ],
)
def test_a_server_on_two_ranks_equals_a_trainer_on_one(serve, engine, family, place, gpu, tmp_path):
    folder, is_moe = checkpoints.write_qwen(tmp_path / "0", SIZES[family], 0), "moe" in family
    variables = {"HARNESS_COLLECTIVES": "1"}
    if not gpu:  # There it would rule CUDA graphs out.
        variables["KERNEL_ROUTES_FINGERPRINTS"] = str(tmp_path)
    with serve(folder, 2, variables=variables, whole_experts=is_moe) as server:
        model, prompts = patch(load(folder, place), engine), prompts_of(4, 41, 38)
        if not gpu:
            # These keep the engine's in some layers. SGLang does not shard Gemma's embedding.
            all_reduces = {("sglang", "llama"): 3, ("sglang", "gemma3"): 4}.get((engine, family), 1)
            expected = {"own gather": 4, "all-reduce": all_reduces}
            assert collectives_of(server, model, prompts[0]) == expected
            assert_differences_are_found(server, model, tmp_path)
        batch, scores = assert_matches(server, model, prompts, 5)
        assert_stock_differs(folder, batch)
        assert_matches(server, model, prompts[1:], 2, temperature=0.7)  # From the prefix cache.
        prompt = batch.input_ids[1].tolist()
        assert_same_bits(torch.tensor(server.call("score", prompt)), scores[1].detach().cpu())
        step_and_push(server, model, batch, scores, tmp_path / "1")
        assert_matches(server, model, prompts[:2], 2)
        perturb(model)
        server.call("push", write_tensors(tmp_path / "2", model), "tensors")
        assert_matches(server, model, prompts[:2], 2)
        routes = ["packed-experts", "deterministic-experts"] if is_moe else []
        report, *_ = assert_every_layer_ran(server, 1 if gpu else 2, "packed-linear", *routes)
        assert ("deterministic-experts" in report["routes"]) == is_moe


@pytest.mark.full
def test_a_long_prefill_sums_in_two_steps(serve, engine, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3_moe"] | {"hidden_size": 1152}, 0)
    options = {"variables": {"HARNESS_COLLECTIVES": "1"}, "whole_experts": True, "chunk": 128}
    with serve(folder, 2, **options) as server:
        found = collectives_of(server, patch(load(folder, "cpu"), engine), *prompts_of(117))
    assert found == {"all-to-all": 4, "own gather": 4, "all-reduce": 1}


@pytest.mark.gpu
def test_differences_are_found_in_an_eager_server(serve, engine, tmp_path):
    folder = checkpoints.write_qwen(tmp_path / "model", SIZES["qwen3_moe"], 0)
    variables = {"KERNEL_ROUTES_FINGERPRINTS": str(tmp_path)}
    with serve(folder, variables=variables) as server:
        assert_stops(server, "sees no op inside a graph")
    options = {"enforce_eager" if engine == "vllm" else "disable_decode_cuda_graph": True}
    with serve(folder, variables=variables, **options) as server:
        assert_differences_are_found(server, patch(load(folder, "cuda"), engine), tmp_path)


def test_smollm2(serve, engine, smollm2, place):
    # Without packed weights, which would take the CPU most of the time.
    with serve(smollm2, routes="on-policy,-packed-linear") as server:
        with torch.no_grad():
            assert_matches(server, patch(load(smollm2, place), engine), [[504, 3575, 282]], 3)
        assert_every_layer_ran(server, 1, "packed-kv")


def assert_stops(server, reason):
    with pytest.raises(EngineStoppedError):
        server.call("reports")
    assert reason in server.log


@pytest.mark.parametrize(
    ("family", "dtype", "is_packed"),
    [
        ("gemma3", "bfloat16", True),
        ("llama", "bfloat16", False),
        ("mistral", "bfloat16", True),
        ("qwen2", "float16", False),  # packed-kv declines it.
        pytest.param("gemma3", "bfloat16", False, marks=pytest.mark.full),
    ],
)
def test_each_head_size_window_and_cache_is_matched_on_two_ranks(
    serve, engine, family, dtype, is_packed, place, gpu, tmp_path
):
    """Qwen3 and its MoE have the longer test above. Prompts are longer than any window here."""
    folder = checkpoints.write_qwen(tmp_path, SIZES[family], 0)
    routes = "on-policy,-packed-linear"
    if dtype == "bfloat16" and not is_packed:
        routes += ",-packed-kv"
    variables = {"VLLM_BATCH_INVARIANT": "1", "HARNESS_GPU_PROFILE": "1"}  # Start as on a GPU.
    with serve(folder, 2, routes, variables, dtype=dtype) as server, torch.no_grad():
        model = patch(load(folder, place).to(getattr(torch, dtype)), engine)
        prompts = prompts_of(4, 70)
        batch, _ = assert_matches(server, model, prompts, 3)
        assert_matches(server, model, prompts_of(45, 81), 2)  # Partly from the prefix cache.
        assert_stock_differs(folder, batch)
        for report in assert_every_layer_ran(server, 1 if gpu else 2):
            owner = report["routes"]["packed-kv" if is_packed else "deterministic-linear"]
            assert sum(name.endswith("attn") for name in owner["calls"]) == 2


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_hook_on_a_part_of_a_fused_block_keeps_the_bits(serve, place, tmp_path):
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0)
    with serve(folder, routes="on-policy,-packed-linear", enforce_eager=True) as server:
        model = patch(load(folder, place))
        assert_matches(server, model, prompts_of(4), 2)
        for _ in range(2):  # The two hooks cancel.
            server.call("call_workers", "negate_outputs", ".attn")
        assert_matches(server, model, prompts_of(70), 3)


@pytest.mark.full
def test_a_head_size_with_no_kernel_stops_the_server(serve, tmp_path):
    with serve(checkpoints.write_qwen(tmp_path, SIZES["qwen3"] | {"head_dim": 96}, 0)) as server:
        assert_stops(server, "its head size is 96")


@pytest.mark.full
def test_a_model_that_cannot_be_matched_stops_the_server(serve, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with serve(
        checkpoints.write_qwen(tmp_path, SIZES["qwen3"] | {"rope_parameters": rope}, 0)
    ) as server:
        assert_stops(server, "its RoPE type is dynamic")


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "family", "setting", "layer"),
    [
        ("sglang", "llama", "mlp_bias", "mlp.gate_up_proj"),
        ("vllm", "qwen3", "attention_bias", "self_attn.o_proj"),
        ("vllm", "qwen3_moe", "attention_bias", "self_attn.o_proj"),
    ],
    indirect=["engine"],
)
def test_a_bias_that_the_engine_drops_stops_the_server(serve, family, setting, layer, tmp_path):
    with serve(checkpoints.write_qwen(tmp_path, SIZES[family] | {setting: True}, 0)) as server:
        assert_stops(server, f"model.layers.0.{layer}.bias is in Transformers' model only")


@pytest.mark.parametrize(
    ("engine", "changes", "reason"),
    [
        ("sglang", {"mlp_only_layers": [0]}, "layers.0.mlp is Experts(number=8, top_k=4, "),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("sglang", {"decoder_sparse_step": 2}, "in the engine, and dense in Transformers"),
                ("sglang", {"tie_word_embeddings": True}, "the head is untied in the engine"),
                ("vllm", {"num_experts": 0, "qk_norm": False} | checkpoints.QWEN3, "q_norm is in"),
                ("vllm", {"num_experts": 0, "model_type": "llama"} | _AS_QWEN3, "built a Qwen3For"),
            ]
        ),
    ],
    indirect=["engine"],
)
def test_a_model_that_the_engine_builds_otherwise_stops_the_server(
    serve, changes, reason, tmp_path
):
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3_moe"] | changes, 0)
    with serve(folder, load_format="dummy") as server:
        assert_stops(server, reason)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_dense_layers_among_sparse_ones_are_matched(serve, engine, place, tmp_path):
    config = transformers.AutoConfig.for_model(**SIZES["qwen3_moe"], mlp_only_layers=[0])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        assert_matches(server, patch(load(tmp_path, place), engine), prompts_of(4, 41), 4)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_cache_that_outlives_updates_stops_the_server(serve, tmp_path):
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0)
    with serve(folder, kv_transfer_config=connector) as server:
        assert_stops(server, "cannot match a server with a KV connector")


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "family", "setting"),
    [("vllm", "llama", "mlp_bias"), ("sglang", "qwen3", "attention_bias")],
    indirect=["engine"],
)
def test_a_bias_that_the_engine_keeps_is_matched(serve, engine, family, setting, place, tmp_path):
    folder = checkpoints.write_qwen(tmp_path, SIZES[family] | {setting: True}, 0)
    with serve(folder) as server:
        assert_matches(server, patch(load(folder, place), engine), prompts_of(4, 41), 4)


@pytest.mark.full
def test_experts_that_are_cut_across_ranks_stop_the_server(serve, engine, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    with serve(checkpoints.write_qwen(tmp_path, SIZES["qwen3_moe"], 0), 2) as server:
        assert_stops(
            server, "add --enable-expert-parallel" if engine == "vllm" else "add --ep-size 2"
        )


@pytest.mark.full
def test_an_fp32_head_is_matched(serve, engine, place, tmp_path):
    options = {"hf_overrides": {"head_dtype": "float32"}}
    options = options if engine == "vllm" else {"enable_fp32_lm_head": True}
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0)
    model = patch(load(folder, place), engine, fp32_head=True)
    with serve(folder, 2, **options) as server:
        assert_matches(server, model, prompts_of(4, 41), 4, 0.7, top_p=0.9)
        batch, _ = assert_matches(server, model, prompts_of(4, 41), 4)
    patch(model, engine, fp32_head=False)
    assert batch.differing(token_logprobs(model, batch.input_ids, batch.attention_mask)) == 8


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_masked_tokens_stop_the_server(serve, tmp_path):
    with serve(checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0), masked_token_ids=[7]) as server:
        assert_stops(server, "cannot match a server with --masked-token-ids")


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_samples_of_one_prompt_differ(serve, engine, place, tmp_path):
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0)
    with serve(folder, variables={"HARNESS_SEEDED_SAMPLER": "1"}) as server:
        batch, _ = assert_matches(server, patch(load(folder, place), engine), prompts_of(4) * 3, 4)
    assert len(batch.input_ids.unique(dim=0)) == 3


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_compiled_model_matches_too(serve, family, place, gpu, tmp_path):
    folder = checkpoints.write_qwen(tmp_path / "model", SIZES[family], 0)
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    variables["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    with serve(folder, variables=variables, **options) as server:
        assert_matches(server, patch(load(folder, place)), prompts_of(4, 41), 4)
        assert_every_layer_ran(server, 1)
        assert "Dynamo bytecode transform" in server.log


def write_with_a_tokenizer(folder):
    checkpoints.write_qwen(folder, SIZES["qwen3"], 0)
    seeded_weights.write_tokenizer(folder, SIZES["qwen3"]["vocab_size"])


@pytest.mark.full
def test_the_manuals_request_over_http(engine, gpu, forks, place, tmp_path):
    write_with_a_tokenizer(tmp_path)
    prompt = [785, 226, 374]
    request = {"model": str(tmp_path), "prompt": prompt, "max_tokens": 8, "temperature": 1.0}
    request |= {"logprobs": 0, "return_token_ids": True}
    with HttpServer(engine, tmp_path, "on-policy", gpu=gpu, forks=forks) as server:
        server.wait()
        (choice,) = server.post("/v1/completions", request)["choices"]
    ids = torch.tensor([prompt + choice["token_ids"]], device=place)
    scores = token_logprobs(patch(load(tmp_path, place), engine), ids)[0, len(prompt) - 1 :]
    assert len(scores) > 1
    assert scores.tolist() == choice["logprobs"]["token_logprobs"]


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_the_example_keeps_equal_bits_as_it_learns(engine, gpu, pytestconfig, tmp_path):
    write_with_a_tokenizer(tmp_path)
    arguments = json.dumps(settings.small_server(engine, gpu=gpu))
    script = pytestconfig.rootpath / "examples" / "rl_loop.py"
    flags = "--model", tmp_path, "--steps", "3", "--tokens", "4", "--arguments", arguments
    environment = settings.environment(engine, tmp_path, gpu=gpu) | {"KERNEL_ROUTES": "on-policy"}
    printed = subprocess.check_output(
        [find_python(engine), script, *flags], env=environment, text=True, timeout=600
    )
    assert re.findall(r"equal bits (\d+) of (\d+)", printed) == [("32", "32")] * 3


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("shape", WHOLE_SIZES)
def test_4096_tokens_at_a_real_shape_through_three_updates(serve, engine, shape, tmp_path):
    folder = checkpoints.write_qwen(tmp_path / "first", WHOLE_SIZES[shape], 0, "cuda")
    options = {"context_length": 1024, "max_total_tokens": 16384, "max_running_requests": 24}
    options |= {"cuda_graph_bs_decode": [1, 8, 24], "mem_fraction_static": 0.9}
    if engine == "vllm":  # Fewer places than prompts, so that prefill and decode share batches.
        options = {"max_model_len": 1024, "max_num_seqs": 24, "kv_cache_memory_bytes": 3 << 30}
        options["compilation_config"] = {"cudagraph_capture_sizes": [1, 8, 24]}
    with serve(folder, chunk=256, **options) as server:
        server.call("reports")  # It measures the free memory first.
        model, prompts = patch(load(folder, "cuda"), engine), prompts_of(*range(5, 389, 12))
        with_checkpointing(model)
        for step in range(4):
            batch, scores = assert_matches(server, model, prompts, 128)
            if step == 0:
                assert_stock_differs(folder, batch)
            if step < 3:
                step_and_push(server, model, batch, scores, tmp_path / "next")
        assert_every_layer_ran(server, 1, "packed-linear")


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("arch", ["off", "sm_80", "sm_89"])
def test_long_sequences_and_a_cache_that_runs_out(serve, engine, arch, tmp_path):
    """The trainer keeps this GPU's own kernels, whichever the server is made to take."""
    size = SIZES["qwen3"] | {"num_attention_heads": 8, "max_position_embeddings": 17408}
    folder = checkpoints.write_qwen(tmp_path, size, 0)
    variables = {"KERNEL_ROUTES_FORCE_ARCH": arch, "SGLANG_TEST_RETRACT": "1"}
    options = {"context_length": 17408, "max_total_tokens": 19200}
    if engine == "vllm":
        options = {"max_model_len": 17408, "num_gpu_blocks_override": 19200 // 32}
        options["disable_log_stats"] = False
    with serve(folder, variables=variables, chunk=2000, **options) as server, torch.no_grad():
        model = patch(load(folder, "cuda"), engine)
        assert_matches(server, model, prompts_of(5, 16300, 16700), 128)
        # These prompts fit in the cache together, and their answers do not.
        prompts = [random.Random(seed).choices(range(1000), k=4700) for seed in range(4)]
        assert_matches(server, model, prompts, 512)
        if engine == "vllm":
            assert server.call("counters")["vllm:num_preemptions"] > 0
        assert_every_layer_ran(server, 1, "packed-kv")


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_write_from_the_workers_own_process_clears_the_prefix(serve, place, tmp_path):
    folder, prompts = checkpoints.write_qwen(tmp_path / "0", SIZES["qwen3"], 0), prompts_of(41)
    model = patch(load(folder, place))
    with serve(folder, variables={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}) as server:
        assert_matches(server, model, prompts, 2)
        for by_loader in (True, False):
            for part in ("input_layernorm", "mlp.down_proj"):  # One is plain, and one is freed.
                assert server.call("cached_tokens", *prompts) >= 32
                name = f"model.layers.0.{part}.weight"
                weight = model.get_parameter(name).data.mul_(1.25)
                written = write_tensors(tmp_path / "1", model, {name: weight})
                server.call("write_in_process", written, by_loader=by_loader)
                assert_matches(server, model, prompts, 2)


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    folder = checkpoints.write_qwen(tmp_path_factory.mktemp("moe"), SIZES["qwen3_moe"], 0)
    sampling = {"do_sample": True, "repetition_penalty": 1.05, "temperature": 0.7, "top_p": 0.8}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    return folder


@pytest.fixture(scope="class")
def server(serve, folder):
    with serve(folder, 2, whole_experts=True) as server:
        yield server


class TestOneServer:
    """It has two ranks. No test clears its prefix cache."""

    PROMPTS = prompts_of(41)

    @pytest.fixture
    def model(self, server, folder, engine, place):
        """The server's weights. Its prefix cache then holds the prompt."""
        server.call("update_from_disk", str(folder))
        server.call("sample", self.PROMPTS, 1)
        return patch(load(folder, place), engine)

    def test_no_default_of_the_model_changes_the_reported_scores(self, server, engine):
        # SGLang reports them before top-p.
        assert server.call("chat_defaults") == ({} if engine == "vllm" else {"top_p": 0.8})

    def test_top_k_and_top_p(self, server, model, engine):
        prompts = [self.PROMPTS[0][:length] for length in (3, 5)]
        for sampling in ({"top_k": 20}, {"top_p": 0.8}, {"top_k": 50, "top_p": 0.6}):
            batch, _ = assert_matches(server, model, prompts, 3, 0.7, **sampling)
            whole = token_logprobs(model, batch.input_ids, batch.attention_mask, 0.7)
            assert batch.differing(whole) == (6 if engine == "vllm" else 0)

    def test_lora_on_every_layer_and_expert(self, server, model, tmp_path):
        pytest.importorskip("peft")
        adapted = with_lora(model, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
        server.call(
            "push", write_tensors(tmp_path, model, dict(server_weights(adapted))), "tensors"
        )
        assert_matches(server, adapted, [self.PROMPTS[0][:8]], 3)

    def test_a_state_dict_changes_the_experts_by_every_path(self, server, model, engine, tmp_path):
        for path in _PATHS[engine]:
            perturb(model)
            server.call("push", write_tensors(tmp_path / path, model), path)
            assert_matches(server, model, [self.PROMPTS[0][:8]], 3)

    def test_the_old_prefix_is_never_served(self, server, model, engine, tmp_path):
        for path in (*_PATHS[engine], "direct", *(["unseen"] if engine == "vllm" else [])):
            assert server.call("cached_tokens", *self.PROMPTS) >= 32
            norm = "model.layers.0.input_layernorm.weight"
            model.get_parameter(norm).data.mul_(1.25)
            tensors = None if path == "disk" else {norm: model.get_parameter(norm).detach()}
            server.call("push", write_tensors(tmp_path / path, model, tensors), path)
            assert_matches(server, model, self.PROMPTS, 2)

    def test_a_running_request_goes_on_with_the_new_weights_alone(
        self, server, model, folder, engine, gpu, tmp_path
    ):
        if gpu and engine == "sglang":
            pytest.skip("on a GPU, the request ends before the pause arrives")
        old = patch(load(folder, model.device), engine)
        perturb(model)
        (prompt,) = self.PROMPTS
        steps = server.call("sample_across_update", prompt, 40, write_tensors(tmp_path, model))
        tokens, served = zip(*steps, strict=True)
        ids = torch.tensor([[*prompt, *tokens]], device=model.device)
        with torch.no_grad():
            before, after = (token_logprobs(m, ids)[0, len(prompt) - 1 :] for m in (old, model))
        update = int((before.cpu() == torch.tensor(served)).cumprod(0).sum())
        assert 0 < update < len(tokens) == 40
        assert_same_bits(torch.tensor(served[update:]), after[update:].cpu())
        assert_matches(server, model, self.PROMPTS, 2)

    def test_a_tensor_that_no_weight_takes_fails_the_update(self, server, model, engine, tmp_path):
        row = model.model.norm.weight.detach()
        strays = {
            "model.layers.0.mlp.experts.8.up_proj.weight": row.expand(128, -1),
            "model.layers.2.input_layernorm.weight": row,
            "model.layers.0.self_attn.o_proj.bias": row,
            "model.layers.0.self_attn.q_proj.base_layer.weight": row.expand(512, -1),
            "model.layers.1.self_attn.k_norm.weight": row,  # Of another shape.
        }
        strays = {name: tensor.contiguous() for name, tensor in strays.items()}
        for path in (*_PATHS[engine], "direct"):
            tensors = strays if path == "direct" else model.state_dict() | strays
            error = server.call("error_of", "push", write_tensors(tmp_path, model, tensors), path)
            assert [name for name in strays if name not in error] == [], (path, error)
            assert_matches(server, model, self.PROMPTS, 2)
        # As an adapter's wrapper renames them, so that their weights get nothing.
        renamed = {
            k.replace("q_proj", "q_proj.base_layer"): t for k, t in model.state_dict().items()
        }
        error = server.call("error_of", "push", write_tensors(tmp_path, model, renamed), "disk")
        assert "layers.1.self_attn.q_proj.base_layer.weight" in error
        assert len(server.call("sample", self.PROMPTS, 1)) == 1
        perturb(model)
        server.call("push", write_tensors(tmp_path, model), "tensors")
        assert_matches(server, model, self.PROMPTS, 2)
