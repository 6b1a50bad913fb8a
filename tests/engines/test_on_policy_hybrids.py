"""on-policy for models with gated delta nets or shared experts, in the real engines."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

from engine_harness.agreement import as_integers
from engine_harness.rollouts import Rollouts
from kernel_routes.transformers import first_difference, patch, token_logprobs

transformers = pytest.importorskip("transformers")

from engine_harness import hybrid_checkpoints
from support.on_policy import assert_stops

_AS_GLM_AIR = {"intermediate_size": 320}  # Its dense layer's width is no multiple of 128 either.


@pytest.fixture(scope="module")
def serve(start, engine, gpu):
    def start_server(model, ranks=1, routes="on-policy", variables=(), chunk=64, **options):
        ranks = 1 if gpu else ranks
        is_moe = options.pop("is_moe", False)
        has_states = options.pop("has_states", True)
        variables = {"HARNESS_EXPERT_PARALLEL": "1", "HARNESS_DELTA_NETS": "1", **dict(variables)}
        if engine == "vllm":
            usual = {"tensor_parallel_size": ranks, "enable_expert_parallel": is_moe}
            usual |= {"enable_prefix_caching": True, "max_num_batched_tokens": chunk}
            usual |= {"max_model_len": 1024}
        else:
            usual = {"tp_size": ranks, "ep_size": ranks if is_moe else 1}
            usual |= {"chunked_prefill_size": chunk, "context_length": 1024}
            usual |= {"max_mamba_cache_size": 24, "mamba_track_interval": 64}
            if has_states:
                usual |= {
                    "disable_radix_cache": False,
                    "mamba_radix_cache_strategy": "extra_buffer",
                }
        return start(model, routes, variables, skip_tokenizer_init=True, **usual | options)

    return start_server


def load(folder, gpu, dtype=torch.bfloat16):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model.to("cuda" if gpu else "cpu")


def prompts_of(*lengths):
    generator = random.Random(0)
    return [generator.choices(range(1000), k=length) for length in lengths]


@torch.no_grad()
def assert_matches(server, model, prompts, tokens):
    batch = Rollouts.sample(server, prompts, tokens, 1.0, model.device)
    scores = token_logprobs(model, batch.input_ids, batch.attention_mask)
    assert (batch.differing(scores), len(batch.logprobs)) == (0, len(prompts) * tokens)
    return batch


@torch.no_grad()
def assert_near_fp32(folder, batch, gpu):
    """With experts, give it many tokens: one whose tie rounds the other way is off by up to 0.1."""
    logits = load(folder, gpu, torch.float32)(batch.input_ids).logits[:, :-1]
    scores = logits.log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0]
    assert (scores[batch.is_sampled] - batch.logprobs).abs().mean() < 0.01


def perturb_and_push(server, model, folder, path):
    for tensor in model.state_dict().values():
        tensor.add_(torch.randn_like(tensor), alpha=5e-3)
    if path == "disk":
        model.save_pretrained(folder)
    else:
        model.config.save_pretrained(folder)
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
    server.call("push", str(folder), path)


def assert_differences_are_found(model, folder):
    assert first_difference(model, folder) is None
    for name, parameter in model.named_parameters():
        if name.endswith(("out_proj.weight", "q_norm.weight", ".gate.weight")):
            saved = parameter.detach().clone()
            parameter.data += 0.05
            assert first_difference(model, folder).op == name.removesuffix(".weight")
            parameter.data.copy_(saved)


def calls_of(server, route):
    """Rank 0's, once every layer of every route has run on every rank."""
    reports = server.call("reports")
    for report in reports:
        for name, found in report["routes"].items():
            assert all(found["calls"].values()), (name, found["calls"])
    return reports[0]["routes"][route]["calls"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("glm4_moe", {}, id="glm4_moe", marks=pytest.mark.full),
        pytest.param("glm4_moe", _AS_GLM_AIR, id="glm4_moe-air"),
        pytest.param("qwen3_5_moe_text", {}, id="qwen3_5_moe_text"),
        pytest.param("qwen3_next", {}, id="qwen3_next"),
    ],
)
def test_a_server_on_two_ranks_equals_a_trainer_on_one(
    serve, engine, family, changes, gpu, tmp_path
):
    folder = hybrid_checkpoints.write(tmp_path / "0", family, **changes)
    variables = {} if gpu else {"KERNEL_ROUTES_FINGERPRINTS": str(tmp_path)}
    variables["HARNESS_FUSED_SHARED_EXPERTS"] = "1"
    with serve(
        folder,
        2,
        variables=variables,
        is_moe=True,
        has_states=family != "glm4_moe",
    ) as server:
        model = patch(load(folder, gpu), engine)
        if not gpu:
            server.call("sample", prompts_of(6), 2)
            assert_differences_are_found(model, tmp_path)
        prompts = prompts_of(1, 70, 5)
        assert_near_fp32(folder, assert_matches(server, model, prompts, 16), gpu)
        for path in ("disk", "tensors"):
            perturb_and_push(server, model, tmp_path / path, path)
            assert_matches(server, model, prompts[2:], 2)
        names = " ".join(calls_of(server, "deterministic-linear"))
    assert ("linear_attn " in f"{names} ") == (family != "glm4_moe")
    assert "shared_expert" in names


def assert_hits_match(server, model, prompt):
    """The server has seen this prompt's start, and resumes from a state that it saved then."""
    assert server.call("cached_tokens", [*prompt, 1]) >= 64
    assert_matches(server, model, [[*prompt, 2, 3]], 2)


def test_a_wrappers_text_from_the_prefix_cache(serve, engine, gpu, tmp_path):
    """As published: with a vision tower, a tied head, and A_log in FP32."""
    options = {"in_wrapper": True, "tie_word_embeddings": True}
    folder = hybrid_checkpoints.write(tmp_path / "0", "qwen3_5_text", **options)
    with serve(folder, 2, chunk=512, language_model_only=True) as server:
        model = patch(load(folder, gpu), engine)
        long, short = prompts_of(310, 62)
        batch = assert_matches(server, model, [long, short], 5)
        assert_near_fp32(folder, batch, gpu)
        assert_hits_match(server, model, long)
        if engine == "sglang":  # It also saves a state on the way through decode.
            assert_hits_match(server, model, batch.input_ids[1, :66].tolist())
        server.call("push", folder, "disk")  # With the tower's weights.
        for path in ("tensors", "disk"):
            perturb_and_push(server, model, tmp_path / path, path)
            assert_matches(server, model, [short], 2)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_differences_are_found_in_a_trainer_with_its_tower(serve, gpu, tmp_path):
    folder = hybrid_checkpoints.write(tmp_path / "0", "qwen3_5_text", in_wrapper=True)
    variables = {"KERNEL_ROUTES_FINGERPRINTS": str(tmp_path)}
    with serve(folder, variables=variables, language_model_only=True, enforce_eager=True) as server:
        server.call("sample", prompts_of(6), 2)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    patch(model.to("cuda" if gpu else "cpu"))
    assert first_difference(model, tmp_path) is None
    model.model.language_model.norm.weight.data += 0.05
    assert first_difference(model, tmp_path).op == "model.norm"


@pytest.mark.full
def test_a_wrapper_that_would_take_images_is_refused(serve, engine, tmp_path):
    folder = hybrid_checkpoints.write(tmp_path, "qwen3_5_text", in_wrapper=True)
    # This checkpoint has no processor, which either engine could miss first.
    no_images = {"limit_mm_per_prompt": {"image": 0, "video": 0}}
    options = no_images if engine == "vllm" else {"enable_multimodal": False}
    with serve(folder, **options) as server:
        assert_stops(server, "add --language-model-only")


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_the_class_for_a_gpu_in_vllms_invariant_mode(serve, gpu, tmp_path):
    folder = hybrid_checkpoints.write(tmp_path, "qwen3_5_text")
    variables = {"HARNESS_GPU_QWEN3_5": "1", "VLLM_BATCH_INVARIANT": "1"}
    with serve(folder, 2, variables=variables) as server:
        assert_matches(server, patch(load(folder, gpu)), prompts_of(1, 9), 3)


@pytest.mark.full
@pytest.mark.parametrize(("family", "changes"), [("glm4_moe", _AS_GLM_AIR), ("qwen3_next", {})])
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_compiled_model_matches_on_two_ranks(serve, family, changes, gpu, tmp_path):
    folder = hybrid_checkpoints.write(tmp_path / "model", family, **changes)
    variables = {"HARNESS_GPU_COMPILE_MODE": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    variables["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    with serve(folder, 2, variables=variables, is_moe=True, **options) as server:
        assert_matches(server, patch(load(folder, gpu)), prompts_of(1, 9), 3)
        assert "Dynamo bytecode transform" in server.log


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_deterministic_routes_alone_are_batch_invariant(serve, engine, family, gpu, tmp_path):
    folder = hybrid_checkpoints.write(tmp_path, family)
    variables = {"VLLM_BATCH_INVARIANT": str(int(gpu))}
    variables["TRITON_INTERPRET"] = str(int(not gpu))  # For the engine's own attention block.
    options = {"enable_deterministic_inference": gpu, "forks": None} if engine == "sglang" else {}
    if engine == "sglang" and gpu:
        options["page_size"] = 16  # With pages of one token, Triton attention stays the engine's.
    routes = "deterministic-linear" if family == "qwen3_5_text" else "deterministic-experts"
    with serve(folder, 1, routes, variables, **options) as server:
        prompts = prompts_of(3, 70)
        together = server.call("log_probabilities", prompts, 3)
        alone = [server.call("log_probabilities", [prompt], 3)[0] for prompt in prompts]
        assert as_integers(alone) == as_integers(together)
        batch = Rollouts.sample(server, prompts * 2, 12, 1.0, "cuda" if gpu else "cpu")
        assert_near_fp32(folder, batch, gpu)
        report = server.call("reports")[0]["routes"]["deterministic-linear"]
    assert report["calls"]["model.layers.0.linear_attn"] > 1
    assert (report["declined"], list(report["notes"])) == ({}, [])


@pytest.mark.full
def test_a_state_in_16_bits_is_refused(serve, engine, tmp_path):
    folder = hybrid_checkpoints.write(tmp_path, "qwen3_5_text")
    option = "mamba_ssm_cache_dtype" if engine == "vllm" else "mamba_ssm_dtype"
    with serve(folder, **{option: "bfloat16"}) as server:
        assert_stops(server, "its recurrent state is not float32")


_YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
@pytest.mark.parametrize(
    ("family", "entries", "is_override"),
    [
        ("qwen3_next", {"rope_parameters": None, "rope_theta": 1e7, "rope_scaling": _YARN}, False),
        ("qwen3_next", {"rope_scaling": _YARN}, True),
        ("qwen3_5_text", {"rope_scaling": _YARN | {"rope_theta": 1e7}}, False),
        ("qwen3_5_text", {"rope_parameters": _YARN | {"mrope_section": [11, 11, 10]}}, True),
    ],
)
def test_yarn_in_sglangs_own_config_classes(serve, family, entries, is_override, gpu, tmp_path):
    in_wrapper = family == "qwen3_5_text"
    folder = hybrid_checkpoints.write(tmp_path / "served", family, in_wrapper=in_wrapper)
    options = {"language_model_only": in_wrapper}
    if is_override:
        overrides = {"text_config": entries} if in_wrapper else entries
        options["json_model_override_args"] = json.dumps(overrides)
    else:
        path = tmp_path / "served" / "config.json"
        config = json.loads(path.read_text())
        config.get("text_config", config).update(entries)
        path.write_text(json.dumps(config))
    rope = hybrid_checkpoints.TINY[family]["rope_parameters"] | _YARN
    same = hybrid_checkpoints.write(tmp_path, family, in_wrapper=in_wrapper, rope_parameters=rope)
    with serve(folder, **options) as server:
        assert_matches(server, patch(load(same, gpu), "sglang"), prompts_of(20), 3)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_layers_that_sglang_would_build_in_another_order_are_refused(serve, tmp_path):
    layer_types = ["full_attention", "linear_attention"]
    with serve(hybrid_checkpoints.write(tmp_path, "qwen3_next", layer_types=layer_types)) as server:
        assert_stops(server, "its layer_types give another order")


@pytest.mark.full
def test_fp16_matches(serve, engine, gpu, tmp_path):
    folder = hybrid_checkpoints.write(tmp_path, "qwen3_5_moe_text")
    with serve(folder, dtype="float16") as server:
        assert_matches(server, patch(load(folder, gpu, torch.float16), engine), prompts_of(2, 9), 3)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("qwen3_5_text", hybrid_checkpoints.QWEN3_5_9B),
        ("qwen3_5_moe_text", hybrid_checkpoints.QWEN3_5_35B_A3B | hybrid_checkpoints.layers(4, 4)),
    ],
    ids=["Qwen3.5-9B", "Qwen3.5-35B-A3B"],
)
def test_4096_tokens_at_a_real_shape_through_an_update(serve, engine, family, size, tmp_path):
    folder = tmp_path / "model"
    hybrid_checkpoints.write(folder, family, in_wrapper=True, device="cuda", **size)
    torch.cuda.empty_cache()
    # Fewer places than prompts, so that prefill and decode share batches.
    if engine == "vllm":
        options = {"max_model_len": 2304, "max_num_seqs": 12}
        options |= {"kv_cache_memory_bytes": size["num_hidden_layers"] * 96 * 2**20}
        options |= {"compilation_config": {"cudagraph_capture_sizes": [12, 64]}}
    else:
        options = {"context_length": 2304, "max_running_requests": 12, "max_total_tokens": 32768}
        options |= {"max_mamba_cache_size": 64, "mem_fraction_static": 0.95}
        options |= {"cuda_graph_bs_decode": [12], "cuda_graph_bs_prefill": [64]}
        options |= {"disable_prefill_cuda_graph": False}
    (text,) = prompts_of(2000)
    prompts = [text[:length] for length in range(1, 2000, 64)]
    with serve(folder, chunk=1024, language_model_only=True, **options) as server:
        model = patch(load(folder, gpu=True), engine)

        def check():
            server.call("sample", [text], 1)
            assert_hits_match(server, model, text)
            assert len(assert_matches(server, model, prompts, 128).logprobs) == 4096

        check()
        shutil.rmtree(folder)  # Each checkpoint takes up to 18 GB.
        perturb_and_push(server, model, folder, "disk")
        check()
        assert any(
            name.endswith("linear_attn") for name in calls_of(server, "deterministic-linear")
        )
    shutil.rmtree(folder)
