"""packed-kv in real vLLM."""

import re

import pytest

from engine_harness import agreement, checkpoints
from support.packed_kv import (
    ROUTE,
    STORY,
    TOLERANCE,
    assert_serves,
    calls_of,
    largest_error,
    prompts_of,
    write_family,
    write_overflowing,
)
from transformers import AutoTokenizer

pytestmark = pytest.mark.parametrize("engine", ["vllm"], indirect=True)
FULL = pytest.mark.full
CHUNKED = {"block_size": 16, "max_num_batched_tokens": 48, "enable_prefix_caching": True}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


@pytest.fixture
def serve(start):
    def start_server(model, routes=ROUTE, variables=(), **options):
        return start(model, routes, variables, **{"skip_tokenizer_init": True} | options)

    return start_server


def cache_tokens(server):
    return int(re.search(r"KV cache size: ([\d,]+) tokens", server.log)[1].replace(",", ""))


def test_smollm2_with_chunks_and_prefix_hits(serve, smollm2, gpu):
    encode = AutoTokenizer.from_pretrained(smollm2).encode
    first, second = encode(STORY + "He saw"), encode(STORY + "Far out on the water there was a")
    with serve(smollm2, **CHUNKED) as server:
        (before,) = calls_of(server)
        assert_serves(server, smollm2, [first], 3, layers=30, tolerance=0.5)
        (after,) = calls_of(server)
        assert_serves(server, smollm2, [second], 2, layers=30, tolerance=0.5)
        assert server.call("cached_tokens", second) >= 48
        tokens = cache_tokens(server)
    assert gpu or {after[name] - before[name] for name in after} == {4}  # Two chunks, two decodes.
    assert tokens == (1 << 27) // (30 * 3 * 208 * 16) * 16


def test_every_token_overflows_on_two_ranks(serve, size, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL needs a GPU for each rank")
    model = write_overflowing(tmp_path, size)
    with serve(model, tensor_parallel_size=2, **CHUNKED) as server:
        assert len(calls_of(server)) == 2
        assert_serves(server, model, prompts_of(90, 5, 61))


@FULL
def test_windows_and_soft_caps(serve, tmp_path):
    settings = {"sliding_window": 20, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}
    model = write_family(tmp_path, "gemma2", **settings)
    with serve(model, **CHUNKED) as server:
        assert_serves(server, model, prompts_of(110, 5, 61), tolerance=2**-3)


@FULL
def test_the_host_plans_no_decode_step_that_a_graph_replays(serve, gpu, tmp_path):
    """Each of its two layers is a cache group of its own."""
    model = write_family(tmp_path, "gemma2", sliding_window=20)
    with serve(model, ROUTE, {"HARNESS_PLANS": "1"}) as server:
        (before,) = server.call("reports")
        assert_serves(server, model, prompts_of(30), 6, tolerance=2**-3)
        (after,) = server.call("reports")
    decode_steps = 0 if gpu else 5
    assert after["plans"][len(before["plans"]) :] == 2 * [30] + 2 * decode_steps * [1]


@FULL
def test_sinks(serve, gpu, tmp_path):
    if not gpu:
        pytest.skip("vLLM has no kernel for gpt-oss's experts on this CPU")
    settings = {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2}
    model = write_family(tmp_path, "gpt_oss", **settings)
    with serve(model, **CHUNKED) as server:
        assert_serves(server, model, prompts_of(110, 5, 61), tolerance=2**-3)


@FULL
def test_speculation_and_preemption_in_a_compiled_model(serve, size, gpu, tmp_path):
    model = write_overflowing(tmp_path / "model", size)
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    options = {
        "block_size": 16,
        "speculative_config": NGRAM,
        "num_gpu_blocks_override": 9,
        "max_model_len": 96,
    }
    if not gpu:
        compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
        options |= {"enforce_eager": False, "compilation_config": compilation}
    prompts = [3 * prompt for prompt in prompts_of(9, 9, 9, 9)]
    with serve(model, ROUTE, variables, disable_log_stats=False, **options) as server:
        assert_serves(server, model, prompts, 16)
        counters = server.call("counters")
    assert counters["vllm:num_preemptions"] > 0
    assert counters["vllm:spec_decode_num_drafts"] > 0


@FULL
def test_a_draft_model_is_packed_too(serve, size, tmp_path):
    """It is its own draft, so nearly every token is accepted unless the draft's cache is wrong."""
    model = write_overflowing(tmp_path, size)
    drafting = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 3}
    options = {"speculative_config": drafting, "disable_log_stats": False}
    options["compilation_config"] = {"cudagraph_capture_sizes": [4, 8, 16]}
    prompts = prompts_of(90, 5, 61)
    with serve(model, **options, **CHUNKED) as server:
        run = server.call("log_probabilities", prompts, 24)
        (calls,) = calls_of(server)
        counters = server.call("counters")
    assert largest_error(model, prompts, run) < TOLERANCE
    assert len(calls) == 4
    assert min(calls.values()) > 0
    accepted = counters["vllm:spec_decode_num_accepted_tokens"]
    assert accepted > 0.8 * counters["vllm:spec_decode_num_draft_tokens"]


@FULL
@pytest.mark.gpu  # vLLM has no gated delta net for this CPU.
def test_a_partial_prefix_hit_in_a_hybrid_model_copies_the_overflow_too(serve, tmp_path):
    """The copy is read after its source block has been reused."""
    settings = {"layer_types": 2 * ["linear_attention", "full_attention"], "num_hidden_layers": 4}
    settings |= {"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    model = write_family(tmp_path, "qwen3_5_text", **settings)
    options = {"prefix_match_unit": 16, "enable_prefix_caching": True, "max_model_len": 512}
    options |= {"num_gpu_blocks_override": 24, "gdn_prefill_backend": "triton"}
    shared, tail = prompts_of(49, 200)
    with serve(model, **options) as server:
        assert_serves(server, model, [shared], 1)
        assert server.call("cached_tokens", shared + tail) == 48
        for other in prompts_of(*8 * [200], seed=1):
            assert_serves(server, model, [other], 1)
            assert server.call("cached_tokens", shared + tail) > 48
        assert_serves(server, model, [shared + tail])


@FULL
def test_lora_and_sleep(serve, size, gpu, tmp_path):
    model = write_overflowing(tmp_path / "model", size)
    adapter = str(checkpoints.write_lora(tmp_path / "adapter", size))
    prompts = prompts_of(40)
    options = {"enable_lora": True, "max_lora_rank": 8, "enable_sleep_mode": gpu}
    with serve(model, **options) as server, serve(model, "off", **options) as stock:
        base = assert_serves(server, model, prompts)
        ours, theirs = (s.call("log_probabilities", prompts, 4, adapter) for s in (server, stock))
        if gpu:
            server.call("sleep_and_wake", 1)
            assert agreement.as_integers(assert_serves(server, model, prompts)) == (
                agreement.as_integers(base)
            )
    assert agreement.compare(ours, theirs).mean < agreement.compare(ours, base).mean / 4


@FULL
@pytest.mark.gpu
def test_fp8_weights_with_a_bf16_cache(serve, size, tmp_path):
    model = checkpoints.write_qwen(tmp_path, size | checkpoints.QWEN3, seed=0)
    with serve(model, "auto", quantization="fp8", **CHUNKED) as server:
        assert_serves(server, model, prompts_of(90, 5, 61), layers=1, tolerance=2**-2)


@FULL
@pytest.mark.gpu  # Where shorter chunks read the cache in place.
def test_long_chunks_unpack_their_prefix(serve, size, tmp_path):
    model = write_overflowing(tmp_path, size)
    options = CHUNKED | {"max_num_batched_tokens": 320, "max_model_len": 1024}
    with serve(model, **options) as server:
        assert_serves(server, model, prompts_of(950, 5, 161))


DECLINED = {
    "its head size is 96": ("qwen3", {"head_dim": 96}, {}),
    "its KV cache is in float16": ("qwen3", {}, {"dtype": "float16"}),
    "a KV connector": (
        "qwen3",
        {},
        {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
    ),
}


@FULL
@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_cannot_serve_keeps_the_engines_backend(serve, reason, tmp_path):
    family, settings, options = DECLINED[reason]
    model = write_family(tmp_path, family, **settings)
    prompts = prompts_of(9)
    with serve(model, **options) as server:
        assert (
            largest_error(model, prompts, server.call("log_probabilities", prompts, 2)) < TOLERANCE
        )
        (report,) = server.call("reports")
    found = report["routes"][ROUTE]
    assert found["calls"] == {}
    assert len(found["declined"]) == 2
    assert all(reason in given for given in found["declined"].values())


@FULL
@pytest.mark.parametrize("routes", ["auto", ROUTE])
def test_an_encoder_starts(start, routes, smollm2, gpu):
    variables = {} if gpu else {"KERNEL_ROUTES_CALIBRATE": "1"}  # Or auto would not consider it.
    overrides = {"is_causal": False}
    with start(smollm2, routes, variables, runner="pooling", hf_overrides=overrides) as server:
        (report,) = server.call("reports")
    assert report["routes"][ROUTE]["declined"] == {"the model": "it has no KV cache"}


@FULL
def test_stages_pack_together_or_not_at_all(serve, gpu, tmp_path):
    """Only the last stage holds the draft, whose heads are of a size that is not packed."""
    if gpu:
        pytest.skip("NCCL needs a GPU for each rank")
    model = write_family(tmp_path / "model", "qwen3")
    draft = write_family(tmp_path / "draft", "qwen3", head_dim=96)
    drafting = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    prompts = prompts_of(9)
    with serve(model, pipeline_parallel_size=2, speculative_config=drafting) as server:
        for _ in range(8):  # More steps than a stage may tell the next of, unheard.
            run = server.call("log_probabilities", prompts, 1)
        first, last = (report["routes"][ROUTE] for report in server.call("reports"))
    assert largest_error(model, prompts, run) < TOLERANCE
    assert first["calls"] == last["calls"] == {}
    (reason,) = first["declined"].values()
    assert reason.startswith("in pipeline stage 1, its head size is 96")
