"""`explain` and `compile` against real starts. Other files ask their own servers of Qwen too."""

import os
import subprocess
import sys

import pytest
import torch

from engine_harness import checkpoints, moe_checkpoints
from support.estimates import assert_foreseen
from transformers import AutoConfig, AutoModelForCausalLM

ROUTES = "packed-linear,packed-experts"
WITHOUT_A_GPU = dict.fromkeys(("VLLM_MLA_DISABLE", "HARNESS_MLA", "TRITON_INTERPRET"), "1")
SMALL = {name: size for name, size in checkpoints.TINY.items() if isinstance(size, int)}
SMALL |= {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SPARSE = moe_checkpoints.FAMILIES
FAMILIES = {
    **{name: {} for name in ("llama", "mistral", "phi3", "granite", "olmo2", "gemma3_text")},
    **{name: SPARSE[name] for name in ("mixtral", "granitemoe", "glm4_moe", "deepseek_v3")},
    "deepseek_v2": SPARSE["deepseek_v3"]
    | {"q_lora_rank": None, "topk_method": "greedy", "scoring_func": "softmax"}
    | {"n_routed_experts": 32, "first_k_dense_replace": 1},
    "qwen3_next": SPARSE["qwen3_5_moe_text"],
    "qwen3_5_moe_text": SPARSE["qwen3_5_moe_text"],
    "qwen3_5_text": {
        "head_dim": 256,
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
    },
    "gpt_oss": {"num_local_experts": 32},
    "gemma2": {},
    "minimax_m2": {
        "num_local_experts": 32,
        "rotary_dim": 32,
        "scoring_func": "sigmoid",
        "use_qk_norm": True,
        "use_routing_bias": True,
    },
    "gemma4_text": {"hidden_size_per_layer_input": 0, "global_head_dim": 64},
    "nemotron_h": {"layers_block_type": ["attention", "mlp"]},
    "smollm3": {},
}
# These do not start on the CPU, or have other layers there.
NEED_A_GPU = {
    "vllm": {"deepseek_v3", "qwen3_5_text", "qwen3_5_moe_text"},
    "sglang": {"gpt_oss", "gemma2", "smollm3", "gemma4_text"},
}
WIDE = checkpoints.QWEN3_8B | {"hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 8192}
WIDE |= {"num_attention_heads": 16, "num_hidden_layers": 1}


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_explain_foresees_a_start(start, engine, gpu, family, tmp_path):
    if gpu or family in NEED_A_GPU[engine]:
        pytest.skip("these sizes are for the families that start on the CPU")
    settings = SMALL | FAMILIES[family]
    if any(name.endswith("experts") for name in settings):
        settings["num_experts_per_tok"] = 2
    config = AutoConfig.for_model(family, **settings)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    routes = f"{ROUTES},packed-kv,norm-activation"
    with start(tmp_path, routes, WITHOUT_A_GPU, skip_tokenizer_init=True) as server:
        assert_foreseen(server.call("reports")[0], tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("routes", "changes"),
    [
        ("auto", {"tie_word_embeddings": True}),
        (ROUTES, checkpoints.QWEN3_MOE | {"num_experts": 32, "moe_intermediate_size": 768}),
    ],
    ids=["tied", "experts"],
)
def test_after_compile_a_server_compiles_nothing(start, engine, routes, changes, tmp_path):
    if "H100" not in (name := torch.cuda.get_device_name()) and "H200" not in name:
        pytest.skip("these routes need Hopper")
    model = checkpoints.write_qwen(tmp_path / "model", WIDE | changes, seed=0)
    cache = tmp_path / "cache"
    variables = {"KERNEL_ROUTES": routes, "KERNEL_ROUTES_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "kernel_routes", "compile", model, "--gpu", name]
    command += ["--engine", engine]
    subprocess.run(command, env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}, check=True)

    def entries():
        return {path.name: path.stat().st_mtime_ns for path in cache.iterdir()}

    compiled = entries()
    # `auto` leaves attention alone where the server names a backend, as the harness does.
    options = {"attention_backend": None} if engine == "sglang" else {}
    with start(model, routes, variables, skip_tokenizer_init=True, **options) as server:
        for tokens in (3, 20, 100):
            server.call("log_probabilities", [list(range(tokens))], 3)
        server.call("update_from_disk", str(model))
        server.call("log_probabilities", [[5, 17]] * 4, 3)
        (report,) = server.call("reports")
    assert entries() == compiled
    assert all(min(found["calls"].values()) for found in report["routes"].values())
    assert report["model"]["served_share"] > 0.95
    assert_foreseen(report, model)
