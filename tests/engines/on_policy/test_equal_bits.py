"""Real servers' sampled log-probabilities against a patched trainer's, bit for bit."""

import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_harness import checkpoints
from kernel_routes.layers import fingerprints
from kernel_routes.transformers import first_difference, patch, token_logprobs
from support.tensors import assert_same_bits

transformers = pytest.importorskip("transformers")

from support.on_policy import (
    SIZES,
    assert_every_layer_ran,
    assert_matches,
    assert_stock_differs,
    assert_stops,
    load,
    perturb,
    prompts_of,
    step_and_push,
    write_tensors,
)


def collectives_of(server, model, prompt):
    """In one step. Each of the two layers has two sums, and the embedding has an all-reduce."""
    server.call("sample", [[7]], 1)  # In their first step, the ranks agree on the overflow pool.
    before = Counter(server.call("reports")[0]["collectives"])
    assert_matches(server, model, [prompt], 1)
    return Counter(server.call("reports")[0]["collectives"]) - before


def add_mistrals_own_format(folder):
    """Published checkpoints have both, and vLLM prefers this one. Here it is another model."""
    names = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    index = {"metadata": {}, "weight_map": names}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    sizes = {"dim": 128, "hidden_dim": 128, "n_layers": 1, "n_heads": 1, "n_kv_heads": 1}
    (folder / "params.json").write_text(json.dumps(sizes | {"norm_eps": 1e-5, "vocab_size": 128}))
    save_file({"norm.weight": torch.ones(128)}, folder / "consolidated.safetensors")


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
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_requests_without_log_probabilities_raise_no_warning(serve, tmp_path):
    with serve(checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0)) as server:
        for _ in range(20):  # More steps than the report watches.
            server.call("cached_tokens", [5, 17])
        (report,) = server.call("reports")
        assert "No call has reached" not in server.log
    assert all(report["routes"]["on-policy"]["calls"].values())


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


def test_smollm2(serve, engine, smollm2, place, gpu):
    routes, prompts, tokens = "on-policy", [[504, 3575, 282], *prompts_of(9, 41, 60)] * 4, 64
    if not gpu:  # Packed weights would take the CPU most of the time.
        routes, prompts, tokens = "on-policy,-packed-linear", prompts[:1], 3
    with serve(smollm2, routes=routes) as server:
        with torch.no_grad():
            assert_matches(server, patch(load(smollm2, place), engine), prompts, tokens)
        assert_every_layer_ran(server, 1, "packed-kv")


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
    if family == "mistral":
        add_mistrals_own_format(folder)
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
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_dense_layers_among_sparse_ones_are_matched(serve, engine, place, tmp_path):
    config = transformers.AutoConfig.for_model(**SIZES["qwen3_moe"], mlp_only_layers=[0])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        assert_matches(server, patch(load(tmp_path, place), engine), prompts_of(4, 41), 4)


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
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_samples_of_one_prompt_differ(serve, engine, place, tmp_path):
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0)
    with serve(folder, variables={"HARNESS_SEEDED_SAMPLER": "1"}) as server:
        batch, _ = assert_matches(server, patch(load(folder, place), engine), prompts_of(4) * 3, 4)
    assert len(batch.input_ids.unique(dim=0)) == 3


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_compiled_model_matches_on_two_ranks(serve, family, place, gpu, tmp_path):
    folder = checkpoints.write_qwen(tmp_path / "model", SIZES[family], 0)
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    variables["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    options["whole_experts"] = family == "qwen3_moe"
    with serve(folder, 2, variables=variables, **options) as server:
        assert_matches(server, patch(load(folder, place)), prompts_of(4, 41), 4)
        assert_every_layer_ran(server, 1 if gpu else 2)
        assert "Dynamo bytecode transform" in server.log
