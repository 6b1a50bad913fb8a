"""The hooks by which benchmarks/prefill.py times one step of a real server."""

import pytest

from engine_harness import checkpoints, seeded_weights, step_timer
from engine_harness.http_server import HttpServer


@pytest.mark.full
def test_the_step_that_is_timed_is_the_whole_prompts(engine, gpu, forks, size, tmp_path):
    model = checkpoints.write_qwen(tmp_path / "model", size, seed=0)
    seeded_weights.write_tokenizer(tmp_path / "model", size["vocab_size"])
    variables = {"HARNESS_STEP_TIMER": str(tmp_path)}
    with HttpServer(engine, model, "off", gpu=gpu, forks=forks, variables=variables) as server:
        server.wait()

        def time_prefill(clock, prompt):
            step_timer.ask(tmp_path, clock)
            server.post("/v1/completions", {"model": str(model), "prompt": prompt, "max_tokens": 1})
            return step_timer.answer(tmp_path, len(prompt))

        assert list(time_prefill("host", [1] * 40)) == [step_timer.HOST]
        with pytest.raises(RuntimeError, match="took 40 of the prompt's 41 tokens"):
            step_timer.answer(tmp_path, 41)
        assert list(time_prefill("host", [2] * 7)) == [step_timer.HOST]
        if gpu:
            assert len(time_prefill("gpu", [3] * 40)) > 1
