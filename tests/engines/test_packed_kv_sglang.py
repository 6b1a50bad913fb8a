"""packed-kv in real SGLang."""

import json
import re

import pytest

from engine_harness import agreement, checkpoints, sglang_probes
from engine_harness.agreement import as_integers
from kernel_routes.formats.kv_cache import slot_bytes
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

pytestmark = pytest.mark.parametrize("engine", ["sglang"], indirect=True)
FULL = pytest.mark.full
CHUNKED = {"chunked_prefill_size": 48, "disable_radix_cache": False}
ON_A_GPU = {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [8, 48]}


@pytest.fixture(scope="module")
def serve(start, gpu):
    def start_server(model, routes=ROUTE, variables=(), cache_bytes=None, **options):
        defaults = {"skip_tokenizer_init": True} | (ON_A_GPU if gpu else {})
        if cache_bytes:
            defaults["max_total_tokens"] = None
            variables = {"HARNESS_KV_BYTES": str(cache_bytes), **dict(variables)}
        return start(model, routes, variables, **defaults | options)

    return start_server


def cache_tokens(server):
    return int(re.search(r"max_total_num_tokens=(\d+)", server.log)[1])


def test_smollm2_against_stock_with_chunks_and_prefix_hits(serve, smollm2, gpu):
    encode = AutoTokenizer.from_pretrained(smollm2).encode
    first, second = encode(STORY + "He saw"), encode(STORY + "Far out on the water there was a")
    shared = len(encode(STORY.strip()))

    def run(server):
        steps = server.call("log_probabilities", [first], 3)
        assert server.call("cached_tokens", second[:-3]) >= shared // 16 * 16
        return steps + server.call("log_probabilities", [second], 2)

    options = CHUNKED | {"cache_bytes": 1 << 26}
    with serve(smollm2, **options) as server, serve(smollm2, "off", **options) as stock:
        (before,) = calls_of(server)
        ours, theirs = run(server), run(stock)
        (after,) = calls_of(server)
        tokens = cache_tokens(server), cache_tokens(stock)
    assert len(after) == 30
    # Two chunks and two prefix hits. The three decode steps are replayed on a GPU.
    assert {after[name] - before[name] for name in after} == {4 if gpu else 7}
    errors = [largest_error(smollm2, [first, second], each) for each in (ours, theirs)]
    assert errors[0] < max(2 * errors[1], 2**-2)
    assert tokens == ((1 << 26) // (30 * 3 * 208) // 16 * 16, (1 << 26) // (30 * 3 * 256))


NGRAM = [["settings", "speculative_algorithm", "NGRAM"]]
CHAINS = [*NGRAM, ["settings", "speculative_ngram_max_bfs_breadth", 1]]
# The reason, for a server with these changes.
REFUSALS = {
    None: CHAINS,
    "MLA": [["runner", "use_mla_backend", True]],
    "cache is in fp8_e4m3": [["settings", "kv_cache_dtype", "fp8_e4m3"]],
    "head size is 96": [["layer", "head_dim", 96], ["layer", "v_head_dim", 96]],
    "and its values 32": [["layer", "v_head_dim", 32]],
    "an encoder": [["layer", "is_cross_attention", True]],
    "not causal": [["layer", "attn_type", "ENCODER_ONLY"]],
    "within chunks": [["runner.model_config", "attention_chunk_size", 64]],
    "mimo_v2 models": [["runner.model_config.hf_text_config", "model_type", "mimo_v2"]],
    "--enable-hierarchical-cache": [["settings", "enable_hierarchical_cache", True]],
    "--enable-lmcache": [["settings", "enable_lmcache", True]],
    "--enable-unified-memory": [["settings", "enable_unified_memory", True]],
    "disaggregation": [["settings", "disaggregation_mode", "decode"]],
    "context parallelism": [["settings", "dcp_size", 2]],
    "data-parallel attention": [["settings", "attn_dp_size", 2]],
    "masks of its own": [["settings", "enable_mis", True]],
    "--speculative-eagle-topk 1": [["settings", "speculative_algorithm", "EAGLE"]],
    "--speculative-ngram-max-bfs-breadth 1": [
        *NGRAM,
        ["settings", "speculative_ngram_max_bfs_breadth", 10],
    ],
    "speculation by DFLASH": [*CHAINS, ["settings", "speculative_algorithm", "DFLASH"]],
    "--enable-mixed-chunk": [*CHAINS, ["settings", "enable_mixed_chunk", True]],
}


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory, size):
    return write_overflowing(tmp_path_factory.mktemp("overflowing"), size)


@pytest.fixture(scope="module")
def server(serve, overflowing, gpu):
    """On two ranks, unless NCCL would need a GPU for each."""
    variables = {"HARNESS_KV_CHANGES": json.dumps(list(REFUSALS.values()))}
    options = CHUNKED | {"tp_size": 1 if gpu else 2}
    options |= {"enable_memory_saver": gpu, "enable_weights_cpu_backup": gpu}
    with serve(overflowing, ROUTE, variables, **options) as process:
        yield process


def test_every_token_overflows_on_two_ranks(server, overflowing, gpu):
    assert len(calls_of(server)) == (1 if gpu else 2)
    assert_serves(server, overflowing, prompts_of(90, 5, 61))
    for report in server.call("reports"):
        assert any("pages hold 16 tokens" in note for note in report["routes"][ROUTE]["notes"])


def test_it_serves_again_after_its_memory_is_released(server, overflowing):
    prompts = prompts_of(70)
    before = assert_serves(server, overflowing, prompts)
    server.call("sleep_and_wake", 1)
    assert as_integers(assert_serves(server, overflowing, prompts)) == as_integers(before)


def test_each_refusal_gives_its_reason(server):
    server.call("reports")
    reasons = json.loads(re.search(sglang_probes.KV_REASONS, server.log)[1])
    for expected, given in zip(REFUSALS, reasons, strict=True):
        assert given is None if expected is None else expected in given


@FULL
def test_windows_in_a_pool_of_their_own_with_soft_caps_retraction_and_mixed_chunks(serve, tmp_path):
    settings = {"sliding_window": 20, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}
    settings |= {"hidden_act": "gelu_pytorch_tanh", "final_logit_softcapping": None}
    model = write_family(tmp_path, "gemma2", **settings)
    # SGLang reads these as it is imported, so the server is not forked.
    variables = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}
    options = CHUNKED | {"swa_full_tokens_ratio": 0.5, "enable_mixed_chunk": True}
    with serve(model, ROUTE, variables, 1 << 19, forks=None, **options) as server:
        for seed in range(3):  # The pools are reused.
            assert_serves(server, model, prompts_of(5, 9, 100, 61, seed=seed), 8)
        assert "SWAKVPool" in server.log
        assert re.search(r"#retracted_reqs: [1-9]", server.log)
        assert cache_tokens(server) == int((1 << 19) / (1.5 * 2 * 208)) // 16 * 16


@FULL
@pytest.mark.gpu  # SGLang starts gpt-oss on no backend that this CPU has.
def test_sinks(serve, tmp_path):
    settings = {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2}
    model = write_family(tmp_path, "gpt_oss", swiglu_limit=7.0, **settings)
    with serve(model, moe_runner_backend="triton", **CHUNKED) as server:
        assert_serves(server, model, prompts_of(110, 5, 61), tolerance=2**-3)


@FULL
@pytest.mark.gpu  # SGLang has no gated delta net for this CPU.
def test_the_attention_layers_of_a_hybrid_model(serve, tmp_path):
    settings = {"num_hidden_layers": 4, "full_attention_interval": 2}
    settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    settings |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    model = write_family(tmp_path, "qwen3_next", **settings)
    with serve(model, max_mamba_cache_size=64, linear_attn_backend="triton") as server:
        assert_serves(server, model, prompts_of(110, 5, 61), tolerance=2**-3)


@FULL
@pytest.mark.gpu  # SGLang drafts with no backend that this CPU has.
def test_a_draft_model_keeps_its_own_cache_and_is_counted(serve, overflowing, size):
    options = {"speculative_algorithm": "STANDALONE", "speculative_eagle_topk": 1}
    options |= {"speculative_num_steps": 3, "speculative_num_draft_tokens": 4}
    options |= {"speculative_draft_model_path": str(overflowing)}
    options |= {"cache_bytes": 1 << 22, "attention_backend": None}

    def verifications(server):
        return sum(server.call("verifications", each, 12) for each in prompts_of(*[90] * 16))

    with (
        serve(overflowing, "auto,-packed-linear", **options) as server,
        serve(overflowing, "off", **options) as stock,
    ):
        assert_serves(server, overflowing, prompts_of(40, 5), 12)
        ours, theirs = verifications(server), verifications(stock)
        tokens = cache_tokens(server)
    assert ours < 1.15 * theirs < 16 * 11  # That many if no draft token is accepted.
    packed_and_plain = slot_bytes(size["head_dim"]) + 4 * size["head_dim"]
    assert tokens == (1 << 22) // (2 * 2 * packed_and_plain) // 16 * 16


@FULL
def test_n_gram_drafts_that_branch_at_a_breadth_of_one(serve, overflowing, gpu):
    options = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 8}
    options |= {"speculative_ngram_min_bfs_breadth": 1, "speculative_ngram_max_bfs_breadth": 1}
    variables = {} if gpu else {"HARNESS_NGRAM": "1", "TRITON_INTERPRET": "1"}
    prompt, other = prompts_of(9, 2)
    with serve(overflowing, ROUTE, variables, forks=None, **options) as server:
        ((first, *_),) = server.call("log_probabilities", [prompt], 5)
        # The prompt's first new token now has a second sequel, which becomes a second branch.
        server.call("log_probabilities", [[next(iter(first)), *other]], 1)
        run = server.call("log_probabilities", [prompt], 6)
        verifications = server.call("verifications", prompt, 6)
        (calls,) = calls_of(server)  # Only now, since this clears the n-grams.
    assert largest_error(overflowing, [prompt], run) < TOLERANCE
    assert verifications < 3
    assert [count > 0 for count in calls.values()] == [True, True]


@FULL
def test_lora(serve, overflowing, size, gpu, tmp_path):
    adapter = str(checkpoints.write_lora(tmp_path, size))
    options = {"enable_lora": True, "lora_paths": [f"adapter={adapter}"]}
    options |= {"lora_backend": "triton" if gpu else "torch_native"}
    prompts = prompts_of(40)
    with serve(overflowing, **options) as server, serve(overflowing, "off", **options) as stock:
        base = assert_serves(server, overflowing, prompts)
        ours, theirs = (s.call("log_probabilities", prompts, 4, adapter) for s in (server, stock))
    assert agreement.compare(ours, theirs).mean < agreement.compare(ours, base).mean / 4


@FULL
@pytest.mark.gpu
def test_fp8_weights_with_a_bf16_cache(serve, size, tmp_path):
    model = checkpoints.write_qwen(tmp_path, size | checkpoints.QWEN3, seed=0)
    with serve(model, "auto", quantization="fp8", attention_backend=None, **CHUNKED) as server:
        assert_serves(server, model, prompts_of(90, 5, 61), layers=1, tolerance=2**-2)


@FULL
@pytest.mark.gpu
def test_prefill_graphs_of_each_kind_with_their_padding(serve, overflowing):
    """The smallest reads the cache in place, and all but the largest capture the write."""
    options = {"cuda_graph_bs_prefill": [48, 512, 1280], "chunked_prefill_size": 1280}
    options |= {"context_length": 2048, "max_total_tokens": 4096, "disable_radix_cache": False}
    (text,) = prompts_of(1530)
    prompts = [text[:length] for length in (41, 410, 1500, 1530)]
    with serve(overflowing, **options) as server:
        run = [server.call("log_probabilities", [prompt], 3)[0] for prompt in prompts]
        replays = re.findall(r"Prefill batch.*#cached-token: (\d+).*cuda graph: True", server.log)
    assert largest_error(overflowing, prompts, run) < TOLERANCE
    assert replays[-4:] == ["0", "32", "400", "1488"]


DECLINED = {
    "its KV cache is in float16": (ROUTE, {"dtype": "float16"}),
    "the server names an attention backend": ("auto", {}),  # As the harness always does.
}


@FULL
@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_declines_keeps_the_engines_backend_and_pages(serve, reason, gpu, tmp_path):
    routes, options = DECLINED[reason]
    variables = {} if gpu else {"KERNEL_ROUTES_CALIBRATE": "1"}  # Or auto would not consider it.
    model = write_family(tmp_path, "qwen3")
    prompts = prompts_of(9)
    with serve(model, routes, variables, 1 << 20, **options) as server:
        run = server.call("log_probabilities", prompts, 2)
        (report,) = server.call("reports")
        assert "pages hold" not in server.log
        assert cache_tokens(server) == (1 << 20) // (2 * 2 * 256)
    assert largest_error(model, prompts, run) < TOLERANCE
    found = report["routes"][ROUTE]
    assert found["calls"] == {}
    assert [reason in each for each in found["declined"].values()] == [True, True]


@FULL
@pytest.mark.parametrize(
    ("routes", "options", "advice"),
    [("auto", {}, "name packed-kv"), (ROUTE, {"page_size": 1}, "--page-size 16")],
    ids=["auto", "named"],
)
def test_with_triton_attention_it_advises_what_would_help(
    serve, routes, options, advice, gpu, tmp_path
):
    variables = {} if gpu else {"KERNEL_ROUTES_CALIBRATE": "1", "TRITON_INTERPRET": "1"}
    model = write_family(tmp_path, "qwen3")
    with serve(model, routes, variables, attention_backend="triton", **options) as server:
        (report,) = server.call("reports")
    assert [advice in each for each in report["routes"][ROUTE]["declined"].values()] == [True, True]
