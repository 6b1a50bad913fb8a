"""packed-kv's one launch for the q and k norms, RoPE and the cache write, in real engines."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_harness import agreement
from support.estimates import assert_foreseen
from support.packed_kv import ROUTE, TOLERANCE, largest_error, prompts_of, write_family

FULL = pytest.mark.full
PROMPTS = prompts_of(70, 5)
FUSED = "{} of 2 layers have run their norms, RoPE and cache write as one launch"
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}  # Every token takes both.
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 2},
    "qwen2_moe": {"num_experts": 2, "shared_expert_intermediate_size": 0} | EXPERTS,
    "qwen3_moe": {"num_experts": 2, "rope_parameters": YARN, "max_position_embeddings": 128}
    | EXPERTS,
}


def write(folder, family, norm_seed=0, **settings):
    """With q and k norms whose weights are far from neutral, and an eps that counts."""
    write_family(folder, family, rms_norm_eps=1e-2, **settings)
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(norm_seed)
    for name, tensor in tensors.items():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor += 0.4 * torch.randn_like(tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_agrees(server, model, fused=2):
    """Returns the log-probabilities and the report's routes."""
    run = server.call("log_probabilities", PROMPTS, 3)
    assert largest_error(model, PROMPTS, run) < TOLERANCE
    (report,) = server.call("reports")
    assert FUSED.format(fused) in report["routes"][ROUTE]["notes"]
    return run, report["routes"]


def test_qwen3_leaves_its_norms_to_the_write_and_follows_an_update(start, tmp_path):
    first, other = (write(tmp_path / str(seed), "qwen3", seed) for seed in (0, 1))
    with start(first, f"{ROUTE},norm-activation", skip_tokenizer_init=True) as server:
        run, routes = assert_agrees(server, first)
        assert largest_error(other, PROMPTS, run) > 2 * TOLERANCE
        assert_foreseen(server.call("reports")[0], first)
        server.call("update_from_disk", str(other))
        assert_agrees(server, other)
    declined = routes["norm-activation"]["declined"]
    assert sorted(name.rpartition(".")[2] for name in declined) == 2 * ["k_norm"] + 2 * ["q_norm"]
    assert set(declined.values()) == {"packed-kv runs it with RoPE and the cache write"}


@FULL
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_hook_that_comes_after_start_up_runs(start, tmp_path):
    model, negated = (write(tmp_path / name, "qwen3") for name in ("model", "negated"))
    tensors = load_file(negated / "model.safetensors")
    tensors |= {name: -tensor for name, tensor in tensors.items() if "o_proj" in name}
    save_file(tensors, negated / "model.safetensors", {"format": "pt"})
    with start(model, ROUTE, skip_tokenizer_init=True, enforce_eager=True) as server:
        run, _ = assert_agrees(server, model)
        assert largest_error(negated, PROMPTS, run) > 2 * TOLERANCE
        server.call("call_workers", "negate_outputs", ".attn")
        assert_agrees(server, negated)


@FULL
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_and_scaled_tables(start, family, tmp_path):
    model = write(tmp_path, family, **FAMILIES[family])
    with start(model, ROUTE, skip_tokenizer_init=True) as server:
        assert_agrees(server, model)


@FULL
def test_a_block_that_is_not_known_keeps_its_own_steps(start, tmp_path):
    model = write(tmp_path, "granite")
    with start(model, ROUTE, skip_tokenizer_init=True) as server:
        _, routes = assert_agrees(server, model, fused=0)
    assert (
        "2 x model.layers.*.self_attn.attn: GraniteAttention is not" in routes[ROUTE]["notes"][-1]
    )


@FULL
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
@pytest.mark.parametrize(("family", "starts"), [("qwen3", 2), ("llama", 1)])
def test_compiled_by_vllm_it_replaces_the_attention_op(start, family, starts, tmp_path):
    model = write(tmp_path / "model", family)
    variables = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "HARNESS_GPU_COMPILE_MODE": "1"}
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    routes, runs = f"{ROUTE},packed-linear,norm-activation", []
    for _ in range(starts):  # A second start finds the first's cache.
        with start(model, routes, variables, skip_tokenizer_init=True, **options) as server:
            runs.append(agreement.as_integers(assert_agrees(server, model)[0]))
    assert runs[0] == runs[-1]
    source = next((tmp_path / "cache").rglob("computation_graph.py")).read_text()
    assert source.count("= torch.ops.kernel_routes.rope_and_attend") == 2
    assert "torch.ops.vllm." not in source
