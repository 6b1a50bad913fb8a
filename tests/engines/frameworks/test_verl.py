"""Real verl's engine, found through the entry point, against real servers. Then its whole loop."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch

from engine_harness import settings
from engine_harness.launch import Launch
from engine_harness.process import EngineProcess
from transformers import AutoTokenizer

_ROLES = "actor_rollout_ref"
_PROMPTS = [[5, 6, 7], [9], [3, 1, 4, 1, 5], [2, 7]]
_SAMPLING = {"top_k": 40, "top_p": 0.9}
_ONE_RANK = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "MASTER_PORT": "0"}
_COMPARED = "this batch's log-probabilities have the server's bits"
_ENGINES = ["vllm", pytest.param("sglang", marks=pytest.mark.full)]


@pytest.fixture(scope="module")
def trainer(require, models, gpu):
    require("verl")
    variables = {"KERNEL_ROUTES": "on-policy"} | _ONE_RANK
    with EngineProcess("verl", models["dense"], {}, variables, gpu=gpu) as process:
        yield process


@pytest.fixture(scope="module")
def server(start, engine, models, trainer):
    options = {"logprobs_mode": "processed_logprobs"} if engine == "vllm" else {}
    with start(models["dense"], "on-policy", skip_tokenizer_init=True, **options) as process:
        yield process


def allowed_ids(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = set(range(len(tokenizer)))
    if (model / "preprocessor_config.json").exists():
        ids -= {tokenizer.vocab["<|image_pad|>"], tokenizer.vocab["<|video_pad|>"]}
    return sorted(ids)


def sample(server, engine, model, **changes):
    sampling = _SAMPLING | changes
    if engine == "vllm":  # There, verl masks some ids.
        sampling["allowed_token_ids"] = allowed_ids(model)
    answers = server.call("sample", _PROMPTS, 5, 0.7, **sampling)
    served = [value for steps in answers for _, value in steps]
    return list(zip(_PROMPTS, answers, strict=True)), served


def rollout_settings(engine):
    return [f"{_ROLES}.rollout.{k}={v}" for k, v in ({"name": engine} | _SAMPLING).items()]


@pytest.mark.parametrize("lora_rank", [0, pytest.param(4, marks=pytest.mark.full)])
@pytest.mark.parametrize("engine", _ENGINES, indirect=True)
def test_the_engine_has_the_servers_bits(trainer, server, engine, lora_rank, models, tmp_path):
    overrides = *rollout_settings(engine), f"{_ROLES}.model.lora_rank={lora_rank}"
    assert trainer.call("build", "ours", *overrides) == "kernel_routes.verl.engine.OnPolicyEngine"
    server.call("update_from_disk", str(models["dense"]))
    comparisons = trainer.log.count(_COMPARED)
    for _ in range(3):
        samples, served = sample(server, engine, models["dense"])
        for is_packed in (True, False):
            options = {"temperature": 0.7, "use_remove_padding": is_packed}
            assert trainer.call("score", "ours", samples, **options)["log_probs"] == served
        trainer.call("step", "ours", samples, str(tmp_path), temperature=0.7)
        before = server.call("score", _PROMPTS[2])
        server.call("push", str(tmp_path), "tensors")
        assert server.call("score", _PROMPTS[2]) != before
    assert trainer.log.count(_COMPARED) == comparisons + 2


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_moe_model_whose_server_has_an_fp32_head(trainer, start, engine, models, tmp_path):
    overrides = *rollout_settings(engine), f"{_ROLES}.model.path={models['moe']}"
    head = f"+{_ROLES}.rollout.engine_kwargs.vllm.hf_overrides.head_dtype=float32"
    options = {"logprobs_mode": "processed_logprobs", "hf_overrides": {"head_dtype": "float32"}}
    with start(models["moe"], "on-policy", skip_tokenizer_init=True, **options) as server:
        trainer.call("build", "ours", *overrides, head)
        for _ in range(2):
            samples, served = sample(server, engine, models["moe"])
            assert trainer.call("score", "ours", samples, temperature=0.7)["log_probs"] == served
            trainer.call("step", "ours", samples, str(tmp_path), temperature=0.7)
            server.call("push", str(tmp_path), "tensors")


@pytest.mark.parametrize(
    ("engine", "family", "setting"),
    [
        ("vllm", "qwen3_5_text", "model.lora_rank=0"),
        pytest.param("sglang", "qwen3_5_moe_text", "model.lora_rank=0", marks=pytest.mark.full),
        pytest.param("vllm", "qwen3_next", "model.lora_rank=4", marks=pytest.mark.full),
        pytest.param(
            "vllm", "glm4_moe", "actor.fsdp_config.model_dtype=bf16", marks=pytest.mark.full
        ),
    ],
    indirect=["engine"],
)
def test_packed_hybrids_through_an_update(
    trainer, start, engine, family, setting, models, tmp_path
):
    model = models[family]
    # With no top-k, each score shows which ids are masked.
    overrides = f"rollout.name={engine}", f"model.path={model}", setting
    overrides = [f"{_ROLES}.{each}" for each in overrides]
    found = trainer.call("changes", *overrides, is_whole=False)["rollout"]["engine_kwargs"][engine]
    options = {"language_model_only": found.get("language_model_only", False)}
    if engine == "vllm":
        options |= {"logprobs_mode": "processed_logprobs"}
    else:
        options |= {"max_mamba_cache_size": 24}
    variables = {"HARNESS_DELTA_NETS": "1"}
    with start(model, "on-policy", variables, skip_tokenizer_init=True, **options) as server:
        trainer.call("build", "ours", *overrides)
        before = server.call("score", _PROMPTS[2])
        for _ in range(2):
            samples, served = sample(server, engine, model, top_k=-1, top_p=1.0)
            assert trainer.call("score", "ours", samples, temperature=0.7)["log_probs"] == served
            trainer.call("step", "ours", samples, str(tmp_path), temperature=0.7)
            server.call("push", str(tmp_path), "tensors")
        assert server.call("score", _PROMPTS[2]) != before
    assert "pixel_values holds images" in trainer.call("error_of", "score_image", "ours", samples)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_images_and_a_critic_with_a_tower_are_refused_before_a_server_starts(
    trainer, engine, models
):
    text = [{"role": "user", "content": "w1 <image>"}]
    assert not trainer.call("error_of", "read", [{"prompt": text, "images": []}])
    rows = [{"prompt": text, "images": []}, {"prompt": text, "images": ["cat.png"]}]
    assert "column 'images' holds images" in trainer.call("error_of", "read", rows)
    parts = [{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}]
    assert "column 'prompt' holds images" in trainer.call("error_of", "read", [{"prompt": parts}])
    paths = (f"{role}.model.path={models['qwen3_5_text']}" for role in (_ROLES, "critic"))
    assert "critic.model.path" in trainer.call("refusal", *paths, "algorithm.adv_estimator=gae")


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_verls_own_engine_has_the_entropy_but_not_the_bits(trainer, server, engine, models):
    server.call("update_from_disk", str(models["dense"]))
    samples, served = sample(server, engine, models["dense"])
    options = {"temperature": 0.7, "use_remove_padding": False}
    trainer.call("build", "ours", *rollout_settings(engine))
    trainer.call("build", "stock", f"{_ROLES}.actor.strategy=fsdp2", stock=True)
    error = trainer.call("error_of", "score_at", "ours", samples, 1.4)
    assert re.search("10 of 10 log-probabilities differ .* the temperature", error)
    ours, stock = (trainer.call("score", name, samples, **options) for name in ("ours", "stock"))
    assert ours["log_probs"] == served != stock["log_probs"]
    trainer.call("build", "reference", *rollout_settings(engine), role="ref")
    assert trainer.call("score", "reference", samples, **options)["log_probs"] == served
    torch.testing.assert_close(ours["entropy"], stock["entropy"], rtol=2**-6, atol=0)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)  # So as to share the trainer.
@pytest.mark.parametrize(
    "setting",
    [
        "trainer.v1.trainer_mode=colocate_async",
        f"{_ROLES}.rollout.name=trtllm",
        f"{_ROLES}.rollout.temperature=0",
        f"{_ROLES}.rollout.quantization=fp8",
        f"{_ROLES}.model.use_fused_kernels=True",
        f"{_ROLES}.actor.ulysses_sequence_parallel_size=2",
        f"+{_ROLES}.model.override_config.head_dtype=float32",
    ],
)
def test_other_settings_are_named_before_ray_starts(trainer, engine, setting):
    assert setting.lstrip("+").partition("=")[0] in trainer.call("refusal", setting)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_the_manuals_command_sets_the_server_up(trainer, engine, recipe, models):
    words = recipe("main_ppo").replace("\\", "").split()
    flags = words[words.index("verl.trainer.main_ppo") + 1 :]
    flags += [f"{_ROLES}.model.lora_rank=8", f"{_ROLES}.rollout.logprobs_mode=raw_logprobs"]
    flags += [f"{_ROLES}.model.path={models['dense']}"]
    found = trainer.call("changes", *flags)
    assert found["variables"]["KERNEL_ROUTES"] == "on-policy"
    assert found["rollout"]["logprobs_mode"] == "processed_logprobs"
    assert found["model"]["lora"]["merge"]
    found = trainer.call("changes", *flags, f"{_ROLES}.rollout.name=sglang")
    assert found["rollout"]["engine_kwargs"]["sglang"]["enable_deterministic_inference"]
    assert found["rollout"]["engine_kwargs"]["sglang"]["page_size"] == 16
    assert "language_model_only" not in found["rollout"]["engine_kwargs"]["sglang"]


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_the_audit(trainer, engine, assert_audited):
    method = "verl.workers.engine.FSDPEngineWithLMHead.forward_step"
    assert_audited(trainer, "verl", method, "self, micro_batch, loss_function, forward_only, step")


@pytest.mark.parametrize("routes", ["", "auto"])
def test_without_the_route_the_entry_point_imports_nothing(routes, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", routes)
    script = "import sys, kernel_routes.verl.entry_point; print(*sys.modules)"
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | paths)
    loaded = set(printed.decode().split())
    assert not loaded & {"torch", "verl", "kernel_routes.verl.hooks", "kernel_routes.engines"}


def whole_loop(model, gpu, *overrides):
    """Its log. Ray's count of CPUs only limits how many of its idle workers it places."""
    small = settings.small_server("vllm", gpu=gpu)
    in_verl = {"max_model_len", "max_num_seqs", "max_num_batched_tokens", "enforce_eager"}
    in_verl |= {"gpu_memory_utilization"}
    rollout = {name: value for name, value in small.items() if name in in_verl}
    rollout |= {f"engine_kwargs.vllm.{k}": v for k, v in small.items() if k not in in_verl}
    rollout |= _SAMPLING | {"name": "vllm", "n": 2, "temperature": 0.7, "agent.num_workers": 1}
    rollout |= {"tensor_model_parallel_size": 1, "log_prob_micro_batch_size_per_gpu": 2}
    rollout |= {"checkpoint_engine.update_weights_bucket_megabytes": 4}
    if not gpu:
        rollout |= {"free_cache_engine": False, "enable_sleep_mode": False}
    roles = {f"rollout.{name}": value for name, value in rollout.items()}
    roles |= {"model.path": model, "model.override_config.attn_implementation": "eager"}
    roles |= {"actor.ppo_mini_batch_size": 2, "actor.ppo_micro_batch_size_per_gpu": 2}
    roles |= {"actor.optim.lr": 1e-3, "actor.use_kl_loss": True}
    roles |= {"ref.log_prob_micro_batch_size_per_gpu": 2}
    config = {f"{_ROLES}.{name}": value for name, value in roles.items()} | {
        "algorithm.adv_estimator": "grpo",
        "data.train_batch_size": 2,
        "data.max_prompt_length": 16,
        "data.max_response_length": 6,
        "data.dataloader_num_workers": 0,
        "reward.num_workers": 1,
        "trainer.device": "cuda" if gpu else "cpu",
        "trainer.logger": ["console"],
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": 2,
        "trainer.val_before_train": False,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "ray_kwargs.ray_init.address": "local",
        "ray_kwargs.ray_init.num_cpus": 12,
        "ray_kwargs.ray_init.num_gpus": 1,
        "ray_kwargs.ray_init.object_store_memory": 1 << 27,
    }
    flags = [f"++{name}={in_hydra(value)}" for name, value in config.items()]
    command = ["engine_harness.verl_main", *flags, *overrides]
    variables = {"KERNEL_ROUTES": "on-policy", "RAY_enable_worker_prestart": "0"}
    variables |= {"RAY_prestart_worker_first_driver": "0", "RAY_DEDUP_LOGS": "0"}
    variables |= {"HARNESS_DELTA_NETS": "1"}
    variables |= {} if gpu else {"CUDA_VISIBLE_DEVICES": "0"}  # The GPU that Ray is told of.
    with Launch("verl", command, variables, gpu=gpu) as run:
        deadline = time.monotonic() + 900
        while run.is_running and time.monotonic() < deadline:
            time.sleep(0.5)
        return run.log


def in_hydra(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_hydra(item)}" for key, item in value.items()) + "}"
    return str(value)


@pytest.mark.full
def test_the_whole_loop_for_two_steps(require, models, gpu):
    """On Qwen3.5 as published, with a processor. verl's server then masks more ids."""
    require("verl")
    log = whole_loop(models["qwen3_5_moe_text"], gpu)
    differences = re.findall(r"training/rollout_probs_diff_max:(\S+)", log)
    assert differences == ["0.0"] * 2, log[-6000:]
    assert log.count(_COMPARED) == 2
    norms = re.findall(r"actor/grad_norm:(?:np.float64\()?([\d.e-]+)", log)
    assert [float(norm) > 0 for norm in norms] == [True] * 2
