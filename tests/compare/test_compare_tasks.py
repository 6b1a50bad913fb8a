"""Real lm-eval on local tasks. Each test pays for its start, so there are few."""

import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("lm_eval")

# JSON is YAML too.
TASK = {
    "task": "echo",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "documents.jsonl"}},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "Say {{word}}",
    "doc_to_target": "word",
    "num_fewshot": 2,
    "generation_kwargs": {"until": list("ABCD!"), "max_gen_toks": 9},
}
# Stands for a task that executes the reply. It notes what the code would be able to see.
SCORER = """
import os, pathlib

def score(document, replies):
    keys = [value for value in os.environ.values() if value == "sk-made-up"]
    seen = "".join(keys) + os.environ["HF_ALLOW_CODE_EVAL"]
    pathlib.Path("scored").write_text(seen)
    return {"right": replies[0] == document["word"]}
"""


@pytest.fixture
def task(compare, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    documents = (json.dumps({"word": f"w{number}"}) for number in range(24))
    Path("documents.jsonl").write_text("\n".join(documents))
    Path("scorer.py").write_text(SCORER)

    def write(**changes):
        settings = TASK | {"metric_list": [{"metric": "right", "aggregation": "mean"}]} | changes
        lines = [f"{name}: {json.dumps(value)}" for name, value in settings.items()]
        Path("echo.yaml").write_text("\n".join([*lines, "process_results: !function scorer.score"]))
        return "--tasks=echo.yaml"

    return write


def knows(count):
    def answer(prompt):
        word = prompt.split()[-1]
        return f"{word}! and so on" if int(word[1:]) < count else "no idea"

    return answer


def test_a_lower_score_rejects_a_candidate_whose_tokens_agree(stub, compare, task):
    baseline, candidate = stub(text=knows(18)), stub(text=knows(6))
    found = compare(baseline, candidate, task(), "--repeats=2", "--limit=20")
    assert found.status == 1, found.out
    assert "Rejected. echo right is worse by 0.6 +/- 0.22" in found.out
    assert "0.9000 +/- 0.1349" in found.out
    ours, theirs = ([b for b in each.requests if "stop" in b] for each in (baseline, candidate))
    # Every run has the same few-shot examples, and no more stops than vLLM takes.
    assert len(ours) == len(theirs) == 40
    assert len({body["prompt"] for body in ours + theirs}) == 20
    assert (ours[0]["stop"], ours[0]["max_tokens"]) == (list("ABCD"), 9)


def test_code_runs_only_with_the_flag_and_without_the_key(stub, compare, task, monkeypatch):
    for owner in ("BASELINE", "CANDIDATE", "OPENAI", "VLLM"):
        monkeypatch.setenv(f"{owner}_API_KEY", "sk-made-up")
    servers = stub(text=knows(18)), stub(text=knows(18))
    found = compare(*servers, task(unsafe_code=True))
    assert (found.status, servers[0].requests, Path("scored").exists()) == (2, [], False)
    assert "Pass --allow-code" in found.out
    assert compare(*servers, task(unsafe_code=True), "--allow-code").status == 0
    assert Path("scored").read_text() == "1"


def test_finished_repeats_outlive_a_failure(stub, compare, task):
    def fault(body):
        if sum("stop" in each for each in candidate.requests) > 24:
            return 503, {"error": "draining"}

    candidate = stub(text=knows(18), fault=fault)
    found = compare(stub(text=knows(18)), candidate, task())
    assert found.status == 2
    assert "HTTP 503: draining" in found.out
    assert [len(runs) for runs in found.saved["task_runs"].values()] == [2, 1]
    assert found.saved["scores"][0]["candidate"]["mean"] == 0.75


def test_a_missing_task_file(stub, compare):
    assert "There is no task file gone.yaml" in compare(stub(), stub(), "--tasks=gone.yaml").out


def test_the_extra_is_named_when_lm_eval_is_missing(stub, compare, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    found = compare(stub(), stub(), "--tasks=gsm8k")
    assert found.status == 2
    assert "kernel-routes[eval]" in found.out
