"""deterministic-experts by itself, on plain weights. on_policy/ has it with packed ones."""

import pytest

from engine_harness import agreement, moe_checkpoints
from engine_harness.agreement import as_integers

ROUTE = "deterministic-experts"
PROMPTS = [[5, 17, 230, 9, 41], list(range(1, 30))]
pytestmark = pytest.mark.full


@pytest.fixture
def serve(start, engine, gpu):
    def start_server(model, ranks=1, is_expert_parallel=True):
        if gpu and ranks > 1:
            pytest.skip("NCCL does not take two ranks on one GPU")
        variables = {"HARNESS_EXPERT_PARALLEL": "1", "VLLM_BATCH_INVARIANT": str(int(gpu))}
        options = {"tensor_parallel_size": ranks, "enable_expert_parallel": is_expert_parallel}
        if engine == "sglang":
            options = {"tp_size": ranks, "ep_size": ranks if is_expert_parallel else 1}
            options["enable_deterministic_inference"] = gpu
        return start(model, ROUTE, variables, skip_tokenizer_init=True, **options)

    return start_server


def run(server, model, calls):
    """The log-probabilities and the route's notes. Each rank must have reached `calls` layers."""
    found = [server.call("log_probabilities", [prompt], 3)[0] for prompt in PROMPTS]
    assert agreement.compare(found, moe_checkpoints.score(model, PROMPTS, found)).mean < 2**-6
    for report in server.call("reports"):
        ours = report["routes"][ROUTE]
        steps = 6 if report["arch"] == "cpu" else 2  # A CUDA graph's replays are not counted.
        reached = sum(count >= steps for count in ours["calls"].values())
        assert (reached, ours["declined"]) == (calls, {})
    return as_integers(found), " ".join(ours["notes"])


def test_one_rank_and_two_agree_to_the_bit(serve, tmp_path):
    model = moe_checkpoints.write(tmp_path, "qwen3_moe", 0)
    with serve(model) as one, serve(model, 2) as two:
        found, notes = run(one, model, 4)
        assert (run(two, model, 4), notes) == ((found, ""), "")
        assert not one.call("reports")[0]["routes"]["deterministic-linear"]["notes"]


def test_the_report_names_experts_that_are_cut(serve, tmp_path):
    model = moe_checkpoints.write(tmp_path, "qwen3_moe", 0)
    with serve(model, 2, is_expert_parallel=False) as server:
        assert "cut along their inner width" in run(server, model, 4)[1]


def test_the_report_names_a_router_of_another_kind(serve, tmp_path):
    too_many_groups = {"n_routed_experts": 66, "n_group": 33, "topk_group": 33}
    model = moe_checkpoints.write(
        tmp_path, "glm4_moe", 0, **too_many_groups, routed_scaling_factor=0.5
    )
    with serve(model) as server:
        assert "keep the engine's router" in run(server, model, 4)[1]
