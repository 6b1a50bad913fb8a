"""GRPO in real TRL on real vLLM. The ratios are those that TRL itself logs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_harness import settings
from engine_harness.http_server import HttpServer, free_port
from engine_harness.launch import ForkServer
from engine_harness.process import EngineProcess

pytestmark = pytest.mark.xdist_group("trl")

_RATIO = "sampling/raw_importance_sampling_ratio"
_BF16 = {"model_init_kwargs": {"dtype": "bfloat16"}}
_LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "lora_alpha": 32}
_TRUNCATED = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}


@pytest.fixture(scope="module")
def forks(require, gpu):
    require("trl")
    if gpu:
        yield None
        return
    with ForkServer("trl") as server:
        yield server


@pytest.fixture(scope="module")
def start(models, forks, gpu):
    def start_trainer(kind="dense", **variables):
        arguments = settings.small_server("vllm", gpu=gpu)
        variables = {"MASTER_PORT": str(free_port()), "HARNESS_DELTA_NETS": "1"} | variables
        return EngineProcess("trl", models[kind], arguments, variables, gpu=gpu, forks=forks)

    return start_trainer


def has_equal_bits(run):
    """For each step. TRL's log of the largest difference is not rounded."""
    assert len(run["steps"]) == 3
    assert all(step["grad_norm"] > 0 for step in run["steps"])
    assert run["changed"]
    return [
        step["sampling/sampling_logp_difference/max"] == 0
        and step[f"{_RATIO}/min"] == step[f"{_RATIO}/max"] == 1
        for step in run["steps"]
    ]


def test_the_ratio_is_1_on_every_token_for_three_steps(start):
    """With TRL's defaults, which keep FP32 master weights, and no variable set."""
    with start() as trainer:
        assert has_equal_bits(trainer.call("train")) == [True] * 3
        assert "on-policy" in trainer.log


@pytest.mark.full
def test_with_trls_own_class_it_is_not(start):
    with start(KERNEL_ROUTES="on-policy") as trainer:
        assert has_equal_bits(trainer.call("train", stock=True)) == [False] * 3


@pytest.mark.full
def test_truncation_an_fp32_head_and_a_kl_term_then_structured_outputs(start):
    options = _BF16 | _TRUNCATED | {"min_p": 0.2, "cast_lm_head_to_fp32": True, "beta": 0.1}
    with start() as trainer:
        run = trainer.call("train", **options, bf16=False, entropy_coef=0.01)
        # With fewer words, all completions are soon the same, which leaves no gradient.
        words = "(w[1-9][0-9]?)+"
        structured = trainer.call("train", **options, vllm_structured_outputs_regex=words)
    assert has_equal_bits(run) == has_equal_bits(structured) == [True] * 3
    assert [step["kl"] > 0 for step in run["steps"]] == [False, True, True]


@pytest.mark.full
def test_lora_with_a_kl_term_and_an_fp32_head_leaves_the_base_alone(start):
    options = _BF16 | {"beta": 0.1, "temperature": 1.2, "cast_lm_head_to_fp32": True}
    with start() as trainer:
        run = trainer.call("train", **options, lora=_LORA)
    assert has_equal_bits(run) == [True] * 3
    assert all(".lora_" in name for name in run["changed"])
    assert [step["kl"] > 0 for step in run["steps"]] == [False, True, True]


@pytest.mark.full
@pytest.mark.parametrize("lora", [None, _LORA], ids=["whole", "lora"])
def test_a_moe_model_with_its_routers_loss(start, lora):
    with start("moe") as trainer:
        run = trainer.call("train", lora=lora, router_aux_loss_coef=0.01, **_TRUNCATED)
    assert has_equal_bits(run) == [True] * 3
    assert all(3 < step["aux_loss"] < 8 for step in run["steps"])  # It is 4 when balanced.
    assert any(".experts." in name for name in run["changed"])


def test_qwen3_5_as_published_trains_on_text_and_refuses_images(start):
    with start("qwen3_5_text") as trainer:
        error, steps = trainer.call("refusal", data="images")
        assert ("column 'image' holds images" in error, steps) == (True, None), error
        assert "on-policy" not in trainer.log  # No engine has started.
        run = trainer.call("train", data="chat", beta=0.1, max_completion_length=3)
        error, steps = trainer.call("refusal", data="a stream of images")
    assert ("this batch holds images" in error, steps) == (True, 0), error
    assert has_equal_bits(run) == [True] * 3
    assert run["classes"] == ["Qwen3_5ForConditionalGeneration", "Qwen3VLProcessor"]
    assert any(name.endswith(".A_log") for name in run["changed"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        # A user's own instance, with no tower. TRL loads the reference model with one.
        ("qwen3_5_moe_text", {"is_loaded": True, "beta": 0.1, "cast_lm_head_to_fp32": True}),
        ("qwen3_next", _BF16 | _TRUNCATED | {"lora": _LORA}),
        ("glm4_moe", {}),
    ],
)
def test_the_other_families_with_a_shared_expert(start, family, options):
    with start(family) as trainer:
        run = trainer.call("train", **options, max_completion_length=3)
    assert has_equal_bits(run) == [True] * 3
    assert any(".shared_expert" in name for name in run["changed"])


@pytest.mark.full
def test_a_llama_that_is_built_after_its_colocated_server(start):
    """vLLM serves Llama on Transformers' classes, and changes how it calls later instances."""
    options = _BF16 | {"cast_lm_head_to_fp32": True, "beta": 0.1}
    with start("llama") as trainer:
        for _ in range(2):
            assert has_equal_bits(trainer.call("train", **options)) == [True] * 3


@pytest.mark.full
def test_two_trainers_under_ddp_or_fsdp2_with_a_moe_server_across_them(start, gpu):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    group = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    usual = {"vllm_tensor_parallel_size": 2, "ddp_backend": "gloo", "max_completion_length": 3}
    with (
        start("moe", **group, RANK="0", LOCAL_RANK="0") as first,
        start("moe", **group, RANK="1", LOCAL_RANK="1") as second,
        ThreadPoolExecutor() as threads,
    ):
        for options in ({"beta": 0.1}, {"fsdp": True, "beta": 0.1}, {"fsdp": True, "lora": _LORA}):
            calls = [
                threads.submit(rank.call, "train", **usual, **options) for rank in (first, second)
            ]
            run, _ = (call.result() for call in calls)  # TRL gathers each figure from both.
            assert has_equal_bits(run) == [True] * 3
            assert run["is_sharded"] == ("fsdp" in options)


@pytest.mark.full
def test_the_manuals_recipe(start, recipe, models, gpu):
    smaller = f"dict(max_steps=2, max_completion_length=3, use_cpu={not gpu})"
    source = recipe("GRPOTrainer(").replace("**sizes", f"**{smaller}")
    source = source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(models["dense"]))
    with start() as trainer:
        trainer.call("run_script", source)
        assert trainer.log.count("'sampling/sampling_logp_difference/max': '0',") == 2


def serve(model, routes, gpu, forks, **options):
    options |= {"worker_extension_cls": "engine_harness.vllm_worker.Extension"}
    options = {"logprobs_mode": "processed_logprobs"} | options
    variables = {"VLLM_SERVER_DEV_MODE": "1"}
    return HttpServer("vllm", model, routes, gpu=gpu, forks=forks, variables=variables, **options)


@pytest.mark.full
def test_server_mode(start, models, gpu, forks):
    """This server returns no candidates, so the trainer finds top-k and top-p's by itself."""
    with serve(models["dense"], "on-policy", gpu, forks) as server, start() as trainer:
        server.wait()
        usual = {"vllm_mode": "server", "vllm_server_base_url": server.url}
        assert has_equal_bits(trainer.call("train", **usual, **_TRUNCATED)) == [True] * 3
        run = trainer.call("train", **usual, lora=_LORA, generation_kwargs={"temperature": 0.8})
        assert has_equal_bits(run) == [True] * 3
        for reason, options in {
            "min_p, unless the server returns": {"min_p": 0.1, "top_k": 5},
            "logit_bias in generation_kwargs": {"generation_kwargs": {"logit_bias": {3: 1}}},
        }.items():
            error, steps = trainer.call("refusal", **usual, **options)
            assert (reason in error, steps) == (True, None), error
        error, steps = trainer.call("refusal", **usual, cast_lm_head_to_fp32=True)
        assert ("another type for its head" in error, steps) == (True, 0), error


@pytest.mark.full
def test_a_server_without_the_route_stops_the_run_at_its_first_batch(start, models, gpu, forks):
    with serve(models["dense"], "off", gpu, forks) as server, start() as trainer:
        server.wait()
        error, steps = trainer.call("refusal", vllm_mode="server", vllm_server_base_url=server.url)
    assert "the server runs without KERNEL_ROUTES=on-policy" in error
    assert steps == 0


def test_the_audit(start, assert_audited):
    method = "trl.trainer.grpo_trainer.GRPOTrainer._generate_and_score_completions"
    with start() as trainer:
        assert_audited(trainer, "trl", method, "self, inputs, mode")


def test_other_settings_are_named_before_an_engine_starts(start):
    no_correction = {"vllm_importance_sampling_correction": False}
    refused = {
        "use_vllm=False": {"use_vllm": False},
        "repetition_penalty=1.1": {"repetition_penalty": 1.1} | no_correction,
        "continuous_batching=True": {"use_transformers_continuous_batching": True},
        "torch_compile": {"torch_compile": True},
        "neftune_noise_alpha": {"neftune_noise_alpha": 5.0},
        "does not compute in 16 bits": {"bf16": False},
        "DoraLinearVariant": {"lora": _LORA | {"use_dora": True}},
        "lora_dropout": {"lora": _LORA | {"lora_dropout": 0.05}},
    }
    with start() as trainer:
        for reason, options in refused.items():
            error, steps = trainer.call("refusal", **options)
            assert (reason in error, steps) == (True, None), error
        assert "on-policy" not in trainer.log
