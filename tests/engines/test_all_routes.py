"""Every route that can combine with the others, all at once: each does what it does alone."""

import numpy as np
import pytest
import torch

from engine_harness import checkpoints
from kernel_routes.selection import ROUTES

_NEEDS_A_WHOLE_WORKER = "packed-kv"
SHARED = [r.name for r in ROUTES if r.batch_invariant and not r.fixes_order]
SHARED.remove(_NEEDS_A_WHOLE_WORKER)
# The one pair that cannot combine, so there are two largest sets.
FAST = ",".join([*SHARED, "aux-gemv-packed"])
REPEATABLE = ",".join([*SHARED, _NEEDS_A_WHOLE_WORKER, "deterministic-linear"])


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.array_equal(ours.view(np.int32), theirs.view(np.int32))


def layers_run(report):
    counts = {name: sum(n > 0 for n in found["calls"].values()) for name, found in report.items()}
    return {name: count for name, count in counts.items() if count}


def test_deepseek_v4(layers):
    def run(routes):
        layers.call("start", routes)
        return [out for index in (0, 1) for *_, out in layers.call("run", index, 2, 0)]

    assert_same(run("packed-linear,aux-gemv-packed"), run(FAST))
    assert layers_run(layers.call("report")["routes"]).keys() == {
        "aux-gemv-packed",
        "packed-linear",
    }


@pytest.mark.parametrize("invariant", [False, True])
def test_qwen_flash_next(layers, invariant):
    routes = ",".join(SHARED) if invariant else FAST  # deterministic-linear needs a whole worker.
    (alone,), _ = layers.call("run_gated", "gated-residual", invariant, [3])
    (together,), report = layers.call("run_gated", routes, invariant, [3])
    assert_same(together, alone)
    assert layers_run(report["routes"]) == {"gated-residual": 4}


def test_the_qsa_indexer(layers):
    together, report = layers.call("run_topk", FAST, 512)
    assert_same(together, layers.call("run_topk", "exact-topk", 512)[0])
    assert layers_run(report) == {"exact-topk": 1}


def test_a_whole_model_agrees_with_transformers(start, engine, tiny, gpu):
    transformers = pytest.importorskip("transformers")
    prompt = [5, 17, 230, 9, 41]
    variables = {}
    options = {"skip_tokenizer_init": True}
    if gpu:
        variables["VLLM_BATCH_INVARIANT"] = "1"
        options |= {"enable_deterministic_inference": True} if engine == "sglang" else {}
    with start(tiny, REPEATABLE, variables, **options) as server:
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float64)
        (steps,) = server.call("log_probabilities", [prompt], 3)
        (report,) = server.call("reports")
    assert sorted(report["routes"]) == sorted(REPEATABLE.split(","))
    assert layers_run(report["routes"]) == {
        "packed-linear": 5,
        "deterministic-linear": 5,
        "norm-activation": 4,
        "packed-kv": 1,
    }
    for step in steps:
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        assert max(abs(value - expected[token]) for token, value in step.items()) < 2**-5
        prompt.append(next(iter(step)))


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_compiled_moe_on_two_ranks_agrees_with_transformers(start, size, gpu, tmp_path):
    if gpu:
        pytest.skip("two ranks need two GPUs")
    transformers = pytest.importorskip("transformers")
    folder = checkpoints.write_qwen(tmp_path / "model", size | checkpoints.QWEN3_MOE, seed=0)
    routes = ["norm-activation", "packed-experts", "packed-kv", "packed-linear"]
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    variables["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"
    options = {"tensor_parallel_size": 2, "enforce_eager": False, "skip_tokenizer_init": True}
    options["compilation_config"] = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    ids = torch.arange(1, 71)
    with start(folder, ",".join(routes), variables, **options) as server:
        found = torch.tensor(server.call("score", ids.tolist()))
        reports = server.call("reports")
        assert "Dynamo bytecode transform" in server.log
    assert [sorted(layers_run(report["routes"])) for report in reports] == [routes] * 2
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert (found - expected).abs().mean() < 0.01
