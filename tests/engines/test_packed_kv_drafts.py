"""packed-kv with EAGLE and MTP heads, in both real engines."""

import pytest

from support import drafts
from support.packed_kv import TOLERANCE, calls_of, largest_error, prompts_of

pytestmark = pytest.mark.full
DRAFT_TOKENS = 3
NEW_TOKENS = 24
PROMPTS = prompts_of(90, 100, 81, 95, 86, 99)
LEAST_ACCEPTED = 0.6


@pytest.fixture(params=["eagle", "eagle3", "mtp"])
def method(request):
    return request.param


@pytest.fixture
def folders(method, engine, gpu, tmp_path):
    if method == "eagle":
        return drafts.write_eagle(tmp_path, engine)
    if method == "eagle3":
        return drafts.write_eagle3(tmp_path)
    return drafts.write_mtp(tmp_path, is_hybrid=gpu)  # No engine has gated delta nets on this CPU.


def attention_layers(method, gpu):
    return drafts.LAYERS // drafts.HYBRID_INTERVAL if method == "mtp" and gpu else drafts.LAYERS


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_the_heads_cache_is_packed_too(start, method, folders, gpu):
    model, head = folders
    drafting = {"method": method, "model": str(head), "num_speculative_tokens": DRAFT_TOKENS}
    options = {"speculative_config": drafting, "disable_log_stats": False}
    options["skip_tokenizer_init"] = True
    if gpu:
        options["compilation_config"] = {"cudagraph_capture_sizes": [4, 8, 16]}
        options["gdn_prefill_backend"] = "triton"
    with start(model, "auto" if gpu else "packed-kv", **options) as server:
        run = server.call("log_probabilities", PROMPTS, NEW_TOKENS)
        (calls,) = calls_of(server)
        counters = server.call("counters")
    assert largest_error(model, PROMPTS, run) < TOLERANCE
    assert len(calls) == attention_layers(method, gpu) + 1
    assert min(calls.values()) > 0
    accepted = counters["vllm:spec_decode_num_accepted_tokens"]
    assert accepted > LEAST_ACCEPTED * counters["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.gpu  # SGLang drafts with no backend that this CPU has.
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_the_head_keeps_the_engines_cache(start, method, folders, gpu):
    model, head = folders
    options = {"speculative_algorithm": "NEXTN" if method == "mtp" else method.upper()}
    options |= {"speculative_draft_model_path": str(head), "speculative_eagle_topk": 1}
    options |= {"speculative_num_steps": DRAFT_TOKENS}
    options |= {"speculative_num_draft_tokens": DRAFT_TOKENS + 1}
    options |= {"skip_tokenizer_init": True, "attention_backend": None}
    if method == "mtp":
        options |= {"max_mamba_cache_size": 64, "linear_attn_backend": "triton"}
    with start(model, "auto", **options) as server:
        run = server.call("log_probabilities", PROMPTS, NEW_TOKENS)
        (calls,) = calls_of(server)
        steps = sum(server.call("verifications", prompt, NEW_TOKENS) for prompt in PROMPTS)
    assert largest_error(model, PROMPTS, run) < TOLERANCE
    assert len(calls) == attention_layers(method, gpu)
    assert min(calls.values()) > 0
    # Prefill gives one token, and each step gives one besides its accepted drafts.
    accepted = len(PROMPTS) * (NEW_TOKENS - 1) - steps
    assert accepted > LEAST_ACCEPTED * DRAFT_TOKENS * steps
