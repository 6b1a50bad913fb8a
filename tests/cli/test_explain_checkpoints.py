"""`explain` against the published sizes of real checkpoints, in each way of quantizing one."""

import json

import pytest

pytest.importorskip("torch")

from engine_harness.checkpoints import QWEN3_30B_A3B, TINY
from kernel_routes.cli import main
from support.estimates import explained

BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
# A config gives only what differs from Transformers' defaults for the family.
KIMI_K2 = {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "vocab_size": 163840,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    },
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
}
DEEPSEEK_V4_FLASH = {
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_nextn_predict_layers": 1,
    "expert_dtype": "fp4",
    "quantization_config": BLOCK_FP8,
}
GEMMA_4_26B = {
    "model_type": "gemma4",
    "text_config": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
    },
}
NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52,
    "time_step_limit": [0.0, {"__float__": "Infinity"}],
    "hidden_size": 2688,
    "mamba_num_heads": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
    },
}
# Of one layer's experts, which are all but a few percent of an MTP layer.
V4_EXPERTS = 256 * 13_369_344
# The index's total_size, or the parameters of a BF16 checkpoint, less any MTP layer.
PUBLISHED = {
    "DeepSeek-V3.2 in BF16": ({"model_type": "deepseek_v32"}, 2 * 671_877_944_064),
    "DeepSeek-V4-Flash": (DEEPSEEK_V4_FLASH, 159_609_485_896 - V4_EXPERTS),
    "Kimi-K2-Instruct": (KIMI_K2 | {"quantization_config": BLOCK_FP8}, 1_029_173_256_720),
    "Kimi-K2-Thinking": (KIMI_K2 | {"quantization_config": INT4_EXPERTS}, 594_205_904_896),
    "GLM-5": ({"model_type": "glm_moe_dsa", "num_nextn_predict_layers": 1}, 2 * 744e9),
    "MiniMax-M2": ({"model_type": "minimax_m2", "quantization_config": BLOCK_FP8}, 214.32 * 2**30),
    "gemma-4-26B-A4B": (GEMMA_4_26B, 51_611_872_412),
    "Nemotron-3-Nano-30B-A3B": (NEMOTRON_3_NANO, 63_155_886_464),
    "gpt-oss-120b": (GPT_OSS_120B, 65_248_815_744),
}


@pytest.fixture
def checkpoint(tmp_path):
    def write(config, **other_files):
        for name, values in {"config": {"dtype": "bfloat16"} | config, **other_files}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(values))
        return tmp_path

    return write


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_weights_have_their_published_size(checkpoint, name):
    config, nbytes = PUBLISHED[name]
    found = explained(checkpoint(config), "--gpu=h200")
    assert found["weight_bytes"] == pytest.approx(nbytes, rel=0.005)
    assert found["routed_bytes"] < found["weight_bytes"]


def test_a_token_reads_the_published_active_parameters(checkpoint, monkeypatch):
    """Kimi-K2 multiplies by 31.69 billion, of which its head has 163,840 x 7,168."""
    monkeypatch.setenv("KERNEL_ROUTES", "packed-experts")
    found = explained(checkpoint(KIMI_K2), "--gpu=h200")
    share = found["unserved"]["1 x lm_head (bfloat16)"]
    assert 163_840 * 7168 / share == pytest.approx(31_686_066_176, rel=0.001)


def test_experts_that_the_kernels_cannot_run_are_declined(checkpoint):
    found = explained(checkpoint(NEMOTRON_3_NANO), "--gpu=h100")
    reasons = [*found["routes"]["packed-experts"]["declined"].values()]
    assert reasons == ["its experts are not gated"] * 23


def test_a_cache_of_unknown_size_gets_no_figure(checkpoint, capsys):
    assert main(["explain", str(checkpoint(DEEPSEEK_V4_FLASH)), "--gpu=h200", "--tp=4"]) == 0
    shown = capsys.readouterr().out
    assert "fits (estimate)" in shown
    assert "KV cache tokens" not in shown
    assert "routes of its own" in shown


def test_the_words_on_a_quantized_model_agree_with_its_figure(checkpoint, capsys):
    """gpt-oss reads 3.07 GB of BF16 attention and head for a token, and 1.90 GB of experts."""
    assert main(["explain", str(checkpoint(GPT_OSS_120B)), "--gpu=h100"]) == 0
    shown = capsys.readouterr().out
    assert "those are 62% of the bytes read" in shown
    assert "at most 1.17x" in shown
    assert "little to gain" not in shown
    assert "a tenth" not in shown


# Two layers, with 256 x (512 + 256) weights of attention and 256 x 3 x 512 of MLP each.
DENSE = TINY | {"num_hidden_layers": 2}
ATTENTION, MLP, TABLE = 196_608, 393_216, 1024 * 256
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": NVFP4}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MIXED_LAYERS = {
    f"backbone.layers.{index}.{block}.{leaf}_proj": {"quant_algo": algorithm}
    for index in range(2)
    for block, leaves, algorithm in [
        ("self_attn", "qkvo", "FP8"),
        ("mlp", ("gate", "up", "down"), "W4A16_NVFP4"),
    ]
    for leaf in leaves
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
BNB = {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}
BY_GROUP = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "a": {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 8, "type": "float"}},
        "b": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}},
    },
}


def inline(settings):
    return {"quantization_config": settings}


@pytest.mark.parametrize(
    ("config", "files", "attention_bits", "mlp_bits"),
    [
        ({}, {"hf_quant_config": MODELOPT}, 4.5, 4.5),
        ({}, {"hf_quant_config": {"quant_algo": "FP8"}}, 8, 8),
        ({}, {"hf_quant_config": {"quantization": {"quant_algo": None}}}, 16, 16),
        (inline(MODELOPT), {}, 4.5, 4.5),
        (
            inline(MIXED),
            {"hf_quant_config": {"quantization": {"quantized_layers": MIXED_LAYERS}}},
            8,
            4.5,
        ),
        (inline(NVFP4 | {"exclude_modules": ["model.layers.*.self_attn*"]}), {}, 16, 4.5),
        (inline(BLOCK_FP8), {"hf_quant_config": MODELOPT}, 8, 8),
        (inline(BLOCK_FP8 | {"ignored_layers": ["gate", "visual.layers.0.mlp"]}), {}, 8, 8),
        ({"compression_config": BY_GROUP}, {}, 8, 4.125),
        (inline({"quant_method": "compressed-tensors", "kv_cache_scheme": {}}), {}, 16, 16),
        (inline(BNB | {"load_in_8bit": True, "load_in_4bit": False}), {}, 8, 8),
        (inline(BNB | {"load_in_4bit": True, "llm_int8_skip_modules": ["mlp"]}), {}, 4.5, 16),
        (inline(GPTQ | {"bits": 3}), {}, 3.125, 3.125),
        (inline(GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 8}}}), {}, 16, 8.125),
        ({}, {"quantize_config": {"bits": 8, "group_size": -1}}, 8, 8),
        ({}, {"quant_config": {"w_bit": 4, "q_group_size": 64}}, 4.25, 4.25),
        (inline({"quant_method": "mxfp4"}), {}, 16, 16),
    ],
)
def test_a_quantization_is_read_wherever_the_engines_read_it(
    checkpoint, monkeypatch, config, files, attention_bits, mlp_bits
):
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear")
    found = explained(checkpoint(DENSE | config, **files), "--gpu=cpu")
    unquantized = 2 * (2 * TABLE + 5 * 256)
    assert found["weight_bytes"] == unquantized + (ATTENTION * attention_bits + MLP * mlp_bits) / 4
    served = found["routes"]["packed-linear"]["served"]
    assert len(served) == 1 + 4 * [attention_bits, mlp_bits].count(16)


def test_a_language_models_own_quantization_counts(checkpoint):
    outer = {"model_type": "llava", "text_config": DENSE}
    plain = explained(checkpoint(outer), "--gpu=cpu")
    found = explained(checkpoint(outer | {"text_config": DENSE | inline(BLOCK_FP8)}), "--gpu=cpu")
    assert plain["weight_bytes"] - found["weight_bytes"] == 2 * (ATTENTION + MLP)


def test_experts_are_found_under_the_checkpoints_names_for_them(checkpoint):
    kept = [f"model.layers.1.mlp.experts.{n}.{x}_proj" for n in range(128) for x in ("up", "down")]
    config = QWEN3_30B_A3B | {"num_hidden_layers": 3} | inline(BLOCK_FP8 | {"ignore": kept})
    found = explained(checkpoint(config), "--gpu=h100")
    assert found["routes"]["packed-experts"]["served"] == ["model.layers.1.mlp.experts"]


def test_a_modelopt_llama_70b_has_little_to_gain(checkpoint):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    folder = checkpoint({"model_type": "llama"} | sizes, hf_quant_config=MODELOPT)
    found = explained(folder, "--gpu=h100")
    tables = 2 * 128256 * 8192
    expected = 2 * tables + (70.55e9 - tables) * (1 / 2 + 1 / 16)
    assert found["weight_bytes"] == pytest.approx(expected, rel=0.001)
    assert found["estimates"]["decode_speedup"] == pytest.approx(1.01, abs=0.005)
    assert "little to gain" in found["notes"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([4], "is not a JSON object"),
        ({"quant_method": "new"}, "the width of 'new' is not known"),
        (MIXED, "it has no 'quantized_layers'"),
        (GPTQ | {"bits": "4"}, "'4' is no number of bits"),
        (BLOCK_FP8 | {"ignore": "lm_head"}, "ignore is not a list of names"),
        (BLOCK_FP8 | {"ignore": ["re:("]}, "cannot be read"),
    ],
)
def test_a_quantization_that_cannot_be_read_gets_no_estimate(checkpoint, capsys, settings, message):
    assert main(["explain", str(checkpoint(DENSE | inline(settings))), "--gpu=h100"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
