"""What the report says of tied, sparse, pipelined and FP16 models."""

import re

import pytest

from engine_harness import checkpoints
from support.estimates import assert_foreseen

PROMPTS = [[5, 17, 230, 9, 41]]
FULL = pytest.mark.full
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
STAGES = {"vllm": "pipeline_parallel_size", "sglang": "pp_size"}


def reports_of(server):
    server.call("log_probabilities", PROMPTS, 2)
    return server.call("reports")


@pytest.mark.parametrize("engine", ["vllm", pytest.param("sglang", marks=FULL)], indirect=True)
def test_a_tied_head_counts_once_and_ngram_drafts_do_not_keep_it(start, engine, size, tmp_path):
    tied = size | checkpoints.QWEN3 | {"tie_word_embeddings": True}
    model = checkpoints.write_qwen(tmp_path, tied, seed=0)
    options = {"speculative_config": NGRAM} if engine == "vllm" else {}  # SGLang's needs a GPU.
    with start(model, "packed-linear", skip_tokenizer_init=True, **options) as server:
        (report,) = server.call("reports")
    found = report["routes"]["packed-linear"]
    assert (len(found["calls"]), found["kept"]) == (5, {})
    stored = (model / "model.safetensors").stat().st_size
    assert report["model"]["weight_bytes"] == pytest.approx(stored, rel=0.002)
    assert report["model"]["routed_bytes"] == pytest.approx(0.78 * stored, rel=0.03)
    assert report["model"]["served_share"] > 0.99
    assert_foreseen(report, model)


@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=FULL)], indirect=True)
def test_each_pipeline_stage_names_its_experts(start, engine, size, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    model = checkpoints.write_qwen(tmp_path, size | checkpoints.QWEN3_MOE, seed=0)
    with start(model, "packed-linear", skip_tokenizer_init=True, **{STAGES[engine]: 2}) as server:
        first, last = reports_of(server)
        log = server.log
    assert ["lm_head" in each["routes"]["packed-linear"]["calls"] for each in (first, last)] == [
        False,
        True,
    ]
    attention = 256 * (512 + 256)
    head = 1024 * 256
    two_experts = 2 * 3 * 256 * 128
    for report, served in ((first, attention), (last, attention + head)):
        share = report["model"]["served_share"]
        assert share == pytest.approx(served / (served + two_experts), abs=0.005)
    for stage in (1, 2):
        assert f"pipeline stage {stage} of 2" in log
    assert re.search(r"no route serves 49\.\d%: 1 x model.layers.\*.mlp.experts.* experts\)", log)


@FULL
def test_an_fp16_model_is_served_by_the_engine_and_the_log_says_so(start, tiny):
    with start(tiny, "packed-linear", skip_tokenizer_init=True, dtype="float16") as server:
        (report,) = reports_of(server)
        assert "no layer to serve in this model: its weight is float16" in server.log
        assert "routes serve 0.0% of the weight bytes" in server.log
    assert report["model"]["routed_bytes"] == report["model"]["weight_bytes"]


@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=FULL)], indirect=True)
def test_an_engine_that_logs_only_errors_shows_that_auto_found_nothing(start, engine, tiny):
    """TRL sets vLLM's level so, and `sglang.Engine` its own."""
    variables = {"VLLM_LOGGING_LEVEL": "ERROR"}  # It is read on import, so before any fork.
    options = {"log_level": "error"} if engine == "sglang" else {"forks": None}
    options |= {"skip_tokenizer_init": True, "dtype": "float16"}
    with start(tiny, "auto", variables, **options) as server:
        reports_of(server)
        log = server.log
    assert re.search("no route is left to run here|found no layer to serve", log)
    assert log.count("routes serve 0.0% of the weight bytes") == 1
    assert not re.search("Loading weights took|Load weight end", log)


@FULL
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)  # SGLang's drafts need a GPU.
def test_the_report_says_that_a_draft_model_runs_stock(start, tiny):
    draft = {"method": "draft_model", "model": str(tiny), "num_speculative_tokens": 2}
    with start(tiny, "packed-linear", skip_tokenizer_init=True, speculative_config=draft) as server:
        (report,) = server.call("reports")
        log = server.log
    assert "of the target model's weight bytes" in log
    assert "the draft model runs stock" in log
    assert report["has_draft_model"]
