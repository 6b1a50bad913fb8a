"""Real servers under on-policy."""

import pytest

pytest.register_assert_rewrite("support.on_policy")


@pytest.fixture(scope="module")
def place(gpu):
    return "cuda" if gpu else "cpu"


@pytest.fixture(scope="module")
def serve(start, engine, gpu):
    def start_server(model, ranks=1, routes="on-policy", variables=(), chunk=32, **options):
        """With prefix caching, and prompts that are cut into chunks."""
        ranks, variables = 1 if gpu else ranks, {"HARNESS_EXPERT_PARALLEL": "1", **dict(variables)}
        whole_experts = options.pop("whole_experts", False)
        if engine == "vllm":
            usual = {"tensor_parallel_size": ranks, "enable_expert_parallel": whole_experts}
            usual |= {"enable_prefix_caching": True, "max_num_batched_tokens": chunk}
            usual |= {"logprobs_mode": "processed_logprobs", "block_size": 32}
        else:
            usual = {"tp_size": ranks, "ep_size": ranks if whole_experts else 1}
            usual |= {"disable_radix_cache": False, "chunked_prefill_size": chunk}
            usual |= {"page_size": 16} if gpu else {}  # There, the server names Triton attention.
        return start(model, routes, variables, skip_tokenizer_init=True, **usual | options)

    return start_server
