"""packed-kv's overflow pool in the real engines, on a model whose every token overflows."""

import json
import time
import urllib.error

import pytest

from engine_harness.http_server import HttpServer
from kernel_routes.formats.kv_entries import entry_bytes
from support.packed_kv import ROUTE, TOLERANCE, largest_error, prompts_of, write_overflowing

FULL = pytest.mark.full
SLOTS_PER_TOKEN = 4  # Two layers of two heads.
POOL_TOKENS = 80
ERROR = "no host memory left for this request's KV cache overflow"
CHUNKS_AND_PREFIXES = {
    "vllm": {"block_size": 16, "max_num_batched_tokens": 48, "enable_prefix_caching": True},
    "sglang": {"chunked_prefill_size": 48, "disable_radix_cache": False},
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
# Settings, and each rank's entries on the device. Of two ranks, only one can run out.
SETUPS = {
    ("vllm", "overlapped"): ({"async_scheduling": True}, "16"),
    ("vllm", "two ranks"): ({"tensor_parallel_size": 2}, "9999,16"),
    ("vllm", "two stages"): ({"pipeline_parallel_size": 2}, "16,9999"),
    ("vllm", "speculation"): ({"speculative_config": NGRAM, "async_scheduling": False}, "16"),
    ("sglang", "overlapped"): ({"disable_overlap_schedule": False}, "16"),
    ("sglang", "one step at a time"): ({"disable_overlap_schedule": True}, "16"),
    ("sglang", "two ranks"): ({"tp_size": 2}, "9999,16"),
}


@pytest.fixture(scope="session")
def model(tmp_path_factory, size):
    return write_overflowing(tmp_path_factory.mktemp("overflowing"), size)


def small_pool(device_entries="16"):
    """Variables under which the pool with 16 entries on its device ends at POOL_TOKENS."""
    ranks = len(device_entries.split(","))
    host_bytes = (POOL_TOKENS * SLOTS_PER_TOKEN // ranks - 16) * entry_bytes(64)
    return {
        "HARNESS_OVERFLOW_ENTRIES": device_entries,
        "KERNEL_ROUTES_MAX_KV_HOST_MEMORY": str(host_bytes),
    }


def gauges_of(server):
    """For each rank. On a GPU, a report shows the reading that the one before it started."""
    server.call("reports")
    return [report["routes"][ROUTE]["gauges"] for report in server.call("reports")]


def errors_of(server, model, prompts, tokens):
    """Every token that came back is checked, even if its request then failed."""
    errors, run = zip(*server.call("attempt", prompts, tokens), strict=True)
    assert [len(steps) == tokens for steps in run] == [error is None for error in errors]
    assert not any(run) or largest_error(model, prompts, run) < TOLERANCE
    return list(errors)


@pytest.mark.parametrize(
    ("engine", "setup"),
    [pytest.param(*key, marks=() if key[1] == "overlapped" else FULL) for key in SETUPS],
    indirect=["engine"],
    scope="session",
)
def test_without_host_memory_only_what_cannot_fit_fails(start, engine, setup, gpu, model):
    options, entries = SETUPS[engine, setup]
    if gpu and "," in entries:
        pytest.skip("NCCL needs a GPU for each rank")
    options = options | CHUNKS_AND_PREFIXES[engine] | {"skip_tokenizer_init": True}
    with start(model, ROUTE, small_pool(entries), **options) as server:
        # Each of these fits only once the entries of the one before it are freed.
        for prompt in prompts_of(20, 65, 65, seed=1):
            assert errors_of(server, model, [prompt], 3) == [None]
        assert sum(each["overflow_lost_slots"] for each in gauges_of(server)) > 0
        assert "Requests to compute again: 1. Requests that failed: 0." in server.log

        prompts = prompts_of(9, 110, 7)
        first, too_long, last = errors_of(server, model, prompts, 6)
        assert (first, last) == (None, None)
        assert ERROR in too_long
        assert server.call("cached_tokens", prompts[1][:33]) == 0

        (outgrown,) = errors_of(server, model, prompts_of(POOL_TOKENS - 6, seed=2), 20)
        assert ERROR in outgrown

        assert errors_of(server, model, prompts_of(9, 12, seed=3), 3) == [None, None]
        shortages = [each["overflow_shortages"] for each in gauges_of(server)]
        assert errors_of(server, model, prompts_of(5, seed=4), 3) == [None]
        assert [each["overflow_shortages"] for each in gauges_of(server)] == shortages


@FULL
def test_turning_the_cache_over_ten_times_leaks_no_entry(start, engine, model):
    cache_tokens = 192
    sized = {
        "vllm": {"num_gpu_blocks_override": cache_tokens // 16 + 1},  # One is for padding.
        "sglang": {"max_total_tokens": cache_tokens},
    }
    options = sized[engine] | CHUNKS_AND_PREFIXES[engine] | {"skip_tokenizer_init": True}
    variables = {"HARNESS_OVERFLOW_ENTRIES": "64", "KERNEL_ROUTES_MAX_KV_HOST_MEMORY": "128KiB"}
    cache_slots = cache_tokens * SLOTS_PER_TOKEN
    with start(model, ROUTE, variables, **options) as server:
        for turn in range(10):
            prompts = prompts_of(95, 63, 31, seed=turn)
            run = server.call("log_probabilities", prompts, 2)
        assert largest_error(model, prompts, run) < TOLERANCE
        (gauges,) = gauges_of(server)
        assert server.log.count("slots of the KV cache did not pack") == 1
    assert 0.9 * cache_slots < gauges["overflow_entries"] <= cache_slots
    assert gauges["overflow_host_bytes"] > 0
    assert (gauges["overflow_shortages"], gauges["overflow_lost_slots"]) == (0, 0)


@FULL
def test_a_client_reads_the_cause_and_the_metrics_follow(engine, gpu, forks, model):
    variables = small_pool() | {"VLLM_LOG_STATS_INTERVAL": "0.5"}
    options = {"skip_tokenizer_init": True} | {"sglang": {"enable_metrics": True}}.get(engine, {})

    def generate(prompt):
        if engine == "vllm":
            return server.post("/v1/completions", {"prompt": prompt, "max_tokens": 2})
        request = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 2}}
        return server.post("/generate", request)

    def gauge(name):
        (line,) = (line for line in server.metrics() if f"_overflow_{name}{{" in line)
        return float(line.split()[1])

    with HttpServer(
        engine, model, ROUTE, gpu=gpu, forks=forks, variables=variables, **options
    ) as server:
        server.wait()
        assert gauge("lost_slots") == 0
        with pytest.raises(RuntimeError) as raised:
            generate(*prompts_of(110))
        refusal = raised.value.__cause__
        assert isinstance(refusal, urllib.error.HTTPError)
        assert refusal.code >= 500
        assert ERROR in json.dumps(json.load(refusal))
        generate(*prompts_of(9))
        deadline = time.monotonic() + 60
        while gauge("entries") != 10 * SLOTS_PER_TOKEN and time.monotonic() < deadline:
            time.sleep(0.25)
        assert gauge("lost_slots") > 0
        assert gauge("entries") == 10 * SLOTS_PER_TOKEN


@FULL
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_sglangs_pipeline_stages_keep_the_engines_backend(start, gpu, model):
    if gpu:
        pytest.skip("NCCL needs a GPU for each rank")
    with start(model, ROUTE, skip_tokenizer_init=True, pp_size=2) as server:
        assert errors_of(server, model, prompts_of(9), 2) == [None]
        stages = [report["routes"][ROUTE] for report in server.call("reports")]
    assert [stage["calls"] for stage in stages] == [{}, {}]
    for stage in stages:
        (reason,) = stage["declined"].values()
        assert "pipeline parallelism" in reason
