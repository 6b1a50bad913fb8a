"""Bitwise log-probabilities: across TP sizes on the CPU, and across batches on a GPU."""

import random
import subprocess

import pytest

from engine_harness import agreement, checkpoints, settings
from engine_harness.agreement import as_integers
from engine_harness.launch import EngineStoppedError, find_python, other_release

ROUTE = "deterministic-linear"
LINEAR_LAYERS = 9
ATTENTION_LAYERS = 2
NOISE = 2**-5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Llama can have a bias on a row-parallel layer."""
    return checkpoints.write_qwen(tmp_path_factory.mktemp("llama"), checkpoints.TINY_LLAMA, seed=0)


@pytest.fixture
def serve(engine, start, model, gpu):
    def start_server(routes, ranks=1, invariant=gpu, **options):
        variables = {}
        if engine == "vllm":
            options["tensor_parallel_size"] = ranks
            variables["VLLM_BATCH_INVARIANT"] = str(int(invariant))
        else:
            options |= {"tp_size": ranks, "enable_deterministic_inference": invariant}
            if gpu:  # With Triton attention and pages of one token, attention would stay SGLang's.
                options["page_size"] = 16
        return start(model, routes, variables, skip_tokenizer_init=True, **options)

    return start_server


def prompts_of(*lengths):
    generator = random.Random(0)
    return [generator.choices(range(1000), k=length) for length in lengths]


def one_at_a_time(server, prompts):
    return [server.call("log_probabilities", [prompt], 3)[0] for prompt in prompts]


def assert_every_layer_ran(server, engine, ranks, routes=(ROUTE,)):
    reports = server.call("reports")
    assert len(reports) == ranks
    for report in reports:
        assert tuple(report["routes"]) == routes
        found = report["routes"][ROUTE]
        linear = {name: n for name, n in found["calls"].items() if not name.endswith("attn")}
        if packed := report["routes"].get("packed-linear"):
            assert (packed["calls"], packed["kept"]) == (linear, {})
        assert (len(linear), found["declined"]) == (LINEAR_LAYERS, {})
        if other_release(engine):
            assert "attention stays the engine's" in found["notes"][0]
        else:
            assert (len(found["calls"]) - len(linear), list(found["notes"])) == (
                ATTENTION_LAYERS,
                [],
            )
        assert min(found["calls"].values()) > 0


def test_the_invariant_modes_outer_gemms_are_exact(engine, gpu, pytestconfig, tmp_path):
    """RoPE's angles are one, in Transformers before 5.19. A GPU would round them to TF32."""
    if other_release(engine):
        pytest.skip("the script names the pinned release's functions")
    script = pytestconfig.rootpath / "tests" / "support" / "invariant_matmuls.py"
    environment = settings.environment(engine, tmp_path, gpu=gpu) | {"KERNEL_ROUTES": ROUTE}
    command = [find_python(engine), script, engine, "cuda" if gpu else "cpu"]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=300)
    assert "exact" in printed.split()


def test_tp_1_and_2_agree_to_the_bit_where_stock_differs(serve, engine, gpu):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    prompts = prompts_of(5, 70)
    runs = {}
    # The second rank count also reads packed weights, which must change nothing either.
    for routes, sharded in (("off", "off"), (f"auto,{ROUTE}", f"packed-linear,{ROUTE}")):
        with serve(routes, 1) as one, serve(sharded, 2) as two:
            runs[routes] = [one_at_a_time(server, prompts) for server in (one, two)]
            if routes != "off":
                assert_every_layer_ran(one, engine, 1)
                assert_every_layer_ran(two, engine, 2, ("packed-linear", ROUTE))
    stock, routed = runs.values()
    assert as_integers(stock[0]) != as_integers(stock[1])
    assert as_integers(routed[0]) == as_integers(routed[1])
    assert agreement.compare(stock[0], routed[0]).largest <= NOISE


@pytest.mark.full
def test_an_adapter_on_a_row_parallel_layer_is_summed_across_ranks(serve, engine, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    lora = str(checkpoints.write_lora(tmp_path, checkpoints.TINY))
    options = {"enable_lora": True}
    if engine == "sglang":
        options |= {"lora_paths": [f"adapter={lora}"], "lora_backend": "torch_native"}
    with serve("off", 2, **options) as stock, serve(ROUTE, 2, **options) as routed:
        expected, found = (
            server.call("log_probabilities", prompts_of(5), 3, lora) for server in (stock, routed)
        )
        plain = routed.call("log_probabilities", prompts_of(5), 3)
    assert agreement.compare(expected, found).largest <= NOISE
    assert len(plain[0][0].keys() & found[0][0].keys()) < 3  # Of the five likeliest tokens.


@pytest.mark.full
def test_fp32_logits_are_served_unrounded(serve, engine):
    options = {"enable_fp32_lm_head": True}
    if engine == "vllm":
        options = {"hf_overrides": {"head_dtype": "float32"}}
    with serve(ROUTE, **options) as server:
        ((step, *_),) = one_at_a_time(server, prompts_of(5))
        assert_every_layer_ran(server, engine, 1)
    # Rounded to BF16, logits of this size would lie whole multiples of 2^-8 apart.
    first, *others = step.values()
    assert any(0.01 < (first - other) * 2**8 % 1 < 0.99 for other in others)


@pytest.mark.full
def test_a_setting_with_another_order_of_summation_stops_the_engine(serve, engine, gpu):
    if gpu:
        options = {"invariant": False}
        message = "invariant mode: add"
    elif engine == "vllm":
        # Older releases need CUDA ops to look up the default size.
        passes = {"fuse_allreduce_rms": True, "fi_allreduce_fusion_max_size_mb": 1}
        compilation = {"custom_ops": ["none"], "pass_config": passes}
        options = {"ranks": 2, "compilation_config": compilation}
        message = "with the fuse_all"
    else:
        older = {"dp_size": 2, "enable_dp_attention": True}
        options = {"ranks": 2, **(older if other_release(engine) else {"attn_dp_size": 2})}
        message = "cannot be kept with DP attention"
    with serve(ROUTE, **options) as server:
        with pytest.raises(EngineStoppedError):
            server.call("reports")
        assert message in server.log


@pytest.mark.gpu
def test_a_prompt_has_the_same_bits_alone_and_in_a_batch_of_32(serve, engine):
    prompts = prompts_of(*range(3, 99, 3))
    options = {"max_running_requests": 32, "max_total_tokens": 4096}
    if engine == "vllm":
        options = {"max_num_seqs": 32, "max_num_batched_tokens": 1024}
    with serve(ROUTE, **options) as server:
        together = server.call("log_probabilities", prompts, 3)
        assert as_integers(one_at_a_time(server, prompts)) == as_integers(together)
        assert_every_layer_ran(server, engine, 1)


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_a_gated_delta_nets_inputs_take_the_route_at_every_size(layers, engine):
    if other_release(engine):
        pytest.skip("the older release does not fuse these inputs")
    calls = layers.call("count_gdn_calls", [1, 1024, 1025])
    assert (calls["gdn.in_proj_qkvz"], calls["gdn.in_proj_ba"]) == (3, 3)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_a_head_that_is_torchs_own_embedding_is_served(start, gpu, tmp_path):
    transformers = pytest.importorskip("transformers")
    size = {k: v for k, v in checkpoints.TINY.items() if k not in ("architectures", "model_type")}
    config = transformers.Gemma3TextConfig(**size, layer_types=["full_attention"])
    transformers.Gemma3ForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    options = {"skip_tokenizer_init": True, "enable_deterministic_inference": gpu}
    with start(tmp_path, ROUTE, **options) as server:
        one_at_a_time(server, prompts_of(5))
        (report,) = server.call("reports")
    assert report["routes"][ROUTE]["calls"]["model.embed_tokens"] >= 3
