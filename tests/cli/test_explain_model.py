"""`explain MODEL` and `compile` on configs. tests/engines holds them against real starts."""

import json
import sys

import pytest

pytest.importorskip("torch")

from engine_harness.checkpoints import QWEN3_8B, QWEN3_MOE, SMALL
from kernel_routes.cli import main
from kernel_routes.cuda import compiler
from support.estimates import explained

GIB = 2**30
QWEN3_30B = QWEN3_8B | QWEN3_MOE | {"hidden_size": 2048, "num_hidden_layers": 48}
QWEN3_30B |= {"num_key_value_heads": 4, "moe_intermediate_size": 768}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8}
UNKNOWN = {"model_type": "new", "architectures": ["NewForCausalLM"]}
FP8 = {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": ["lm_head"]}}


@pytest.fixture
def write(tmp_path):
    def write_config(config, **changes):
        (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config | changes))
        return str(tmp_path)

    return write_config


def test_an_8b_model_is_foreseen_as_it_was_measured_on_an_h100(write, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "auto,-packed-kv")
    found = explained(write(QWEN3_8B), "--gpu", "h100")
    assert len(found["routes"]["packed-linear"]["served"]) == 145
    assert found["weight_bytes"] == pytest.approx(2 * 8.19e9, rel=0.001)
    assert found["weight_bytes"] - found["routed_bytes"] == pytest.approx(3.39 * GIB, rel=0.01)
    tokens = found["estimates"]["kv_tokens"]
    assert tokens["routed"] - tokens["stock"] == pytest.approx(449_536 - 426_496, rel=0.02)
    assert found["estimates"]["decode_speedup"] == pytest.approx(16 / 12.16, rel=0.005)


@pytest.mark.parametrize(("dtype", "served"), [("bfloat16", 109), ("float16", 0)])
def test_auto_takes_norms_only_beside_packed_weights(write, dtype, served):
    """packed-kv runs the 72 norms of q and k."""
    found = explained(write(QWEN3_8B, dtype=dtype), "--gpu", "h100")
    assert len(found["routes"]["norm-activation"]["served"]) == served


def test_auto_serves_a_qwen3_5_moe_but_for_the_norms_that_run_in_rope(write):
    routes = explained(write({"model_type": "qwen3_5_moe_text"}), "--gpu=h100")["routes"]
    assert len(routes["packed-experts"]["served"]) == 40
    declined = routes["norm-activation"]["declined"]
    assert [*declined.values()] == ["the engine fuses it with RoPE"] * 20


@pytest.mark.parametrize(("width", "added_share"), [(10944, 7 / 8), (12288, 0)])
def test_the_fixed_order_keeps_glm_airs_dense_layer_whole(write, monkeypatch, width, added_share):
    air = {"model_type": "glm4_moe", "num_hidden_layers": 2, "intermediate_size": width}
    folder = write(air | {"hidden_size": 4096, "num_attention_heads": 96, "head_dim": 128})

    def weight_bytes(routes):
        monkeypatch.setenv("KERNEL_ROUTES", routes)
        return explained(folder, "--gpu=h100", "--tp=8")["weight_bytes"]

    added = weight_bytes("on-policy") - weight_bytes("packed-linear")
    assert added == added_share * 3 * 4096 * width * 2


def test_on_policy_serves_the_norms_that_would_run_in_rope(write, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "on-policy")
    routes = explained(write({"model_type": "qwen3_5_text"}), "--gpu=h100")["routes"]
    assert routes["norm-activation"]["declined"] == {}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen2", (1536, 8960, 12, 2, 128)),
        ("gemma3_text", (1152, 6912, 4, 1, 256)),
        ("qwen3", (1024, 3072, 16, 8, 128)),
    ],
)
def test_every_linear_layer_of_a_small_model_is_served(write, family, sizes):
    names = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    size = dict(zip(names.split(), sizes, strict=True)) | {"tie_word_embeddings": True}
    found = explained(write(QWEN3_8B, model_type=family, **size), "--gpu", "h100")
    assert found["routes"]["packed-linear"]["declined"] == {}
    assert found["served_share"] > 0.99


def test_ranks_share_the_weights(write):
    whole, part = (explained(write(QWEN3_8B), "--gpu=h100", "--tp", n) for n in (1, 4))
    assert 4 * part["weight_bytes"] == pytest.approx(whole["weight_bytes"], rel=0.001)


def test_a_model_that_fits_only_packed_is_shown_as_such(write):
    found = explained(write(QWEN3_8B, num_hidden_layers=220), "--gpu", "NVIDIA H100 80GB HBM3")
    assert found["estimates"]["fits"] == {"stock": False, "routed": True}


def test_experts_count_as_far_as_a_token_reads_them(write, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear")
    without = explained(write(QWEN3_30B), "--gpu=h100")
    assert without["weight_bytes"] == pytest.approx(2 * 30.53e9, rel=0.001)
    experts = "48 x model.layers.*.mlp.experts (bfloat16 experts)"
    assert without["unserved"][experts] == pytest.approx(0.596, abs=0.002)
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear,packed-experts")
    both = explained(write(QWEN3_30B), "--gpu=h100")
    assert both["served_share"] == pytest.approx(without["served_share"] + 0.596, abs=0.002)
    assert both["routed_bytes"] == pytest.approx(0.765 * both["weight_bytes"], rel=0.01)


@pytest.mark.parametrize("card", ["a100", "l40s", "b200"])
def test_originals_are_freed_on_every_gpu_that_the_route_runs_on(write, card, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear")
    found = explained(write(QWEN3_8B), "--gpu", card)
    assert found["routed_bytes"] < 0.8 * found["weight_bytes"]


def test_copies_beside_originals_cost_kv_cache(write, tmp_path):
    (tmp_path / "a.env").write_text("KERNEL_ROUTES=packed-linear\nKERNEL_ROUTES_KEEP_ORIGINAL=1")
    found = explained(write(QWEN3_8B), "--gpu=h100", "--env-file", tmp_path / "a.env")
    assert found["routed_bytes"] > 1.6 * found["weight_bytes"]
    assert found["estimates"]["kv_tokens"]["routed"] < found["estimates"]["kv_tokens"]["stock"]


@pytest.mark.parametrize(
    ("changes", "words", "speedup"),
    [
        (FP8, "little to gain", "at most 1.04x"),
        ({"dtype": "float16"}, "nothing to gain", "no speed"),
    ],
)
def test_where_there_is_little_to_gain_that_comes_first(write, capsys, changes, words, speedup):
    assert main(["explain", write(QWEN3_8B, **changes), "--gpu=h100"]) == 0
    shown = capsys.readouterr().out
    assert shown.index(words) < shown.index("packed-linear serves")
    assert speedup in shown


def test_a_model_with_an_encoder_is_judged_by_its_language_model(write):
    inner = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    tower |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14}
    config = {"model_type": "gemma3", "text_config": inner | {"num_hidden_layers": 34}}
    found = explained(write(config, vision_config=tower | {"vision_use_head": False}), "--gpu=h100")
    assert found["weight_bytes"] == pytest.approx(2 * 4.30e9, rel=0.001)
    assert found["served_share"] > 0.999
    alone = explained(write(config, model_type="not_yet_known"), "--gpu=h100")
    assert alone["weight_bytes"] == pytest.approx(2 * 3.88e9, rel=0.001)
    assert "Only its language model is counted" in alone["notes"][0]


@pytest.mark.parametrize(
    ("config", "gpu", "routes", "is_said"),
    [
        (QWEN3_8B, "h100", "auto", True),
        (QWEN3_8B, "h100", "packed-linear", False),
        (QWEN3_8B, "l40s", "packed-linear,norm-activation", False),
        (QWEN3_8B | {"dtype": "float16"}, "l40s", "auto", False),
        (QWEN3_8B | FP8, "h100", "auto", False),
    ],
)
def test_overlap_is_promised_only_where_it_was_measured(
    write, capsys, monkeypatch, config, gpu, routes, is_said
):
    monkeypatch.setenv("KERNEL_ROUTES", routes)
    assert main(["explain", write(config), "--gpu", gpu]) == 0
    assert ("can add a tenth" in capsys.readouterr().out) == is_said


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--enable-expert-parallel"), ("sglang", "--ep-size 4")]
)
@pytest.mark.parametrize("route", ["on-policy", "deterministic-experts"])
def test_a_fixed_order_of_experts_asks_for_expert_parallelism(
    write, monkeypatch, route, engine, flag
):
    monkeypatch.setenv("KERNEL_ROUTES", route)
    flags = write(QWEN3_30B, num_hidden_layers=2), "--gpu=h100", "--engine", engine
    whole, part = (explained(*flags, "--tp", ranks) for ranks in (1, 4))
    (note,) = part["notes"]
    assert flag in note
    assert whole["notes"] == []
    assert 4 * part["weight_bytes"] == pytest.approx(whole["weight_bytes"], rel=0.002)


def test_on_policy_refuses_the_dense_layers_that_sglang_would_not_build(write, monkeypatch, capsys):
    monkeypatch.setenv("KERNEL_ROUTES", "on-policy")
    command = ["explain", write(QWEN3_30B, num_hidden_layers=2, mlp_only_layers=[0]), "--gpu=h100"]
    assert main([*command, "--engine=vllm"]) == 0
    assert main([*command, "--engine=sglang"]) == 2
    assert "builds every layer with them" in capsys.readouterr().err


def test_a_hub_name_fetches_the_config_alone(smollm2, monkeypatch):
    import huggingface_hub

    asked = []

    def download(name, allow_patterns):
        asked.extend(allow_patterns)
        return smollm2

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    found = explained("HuggingFaceTB/SmolLM2-135M-Instruct", "--gpu=cpu")
    assert {"config.json", "hf_quant_config.json"} <= set(asked)
    assert all(name.endswith(".json") and "*" not in name for name in asked)
    assert found["weight_bytes"] == 2 * 134_515_008


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "has no config.json"),
        ('{"model_type": "qwen3",', [], "truncated or not JSON"),
        ("[]", [], "has no model_type"),
        (UNKNOWN | {"model_type": "new\x1b[2J"}, [], r"does not know the 'new\x1b[2J' family"),
        ({"model_type": "t5"}, [], "it is no causal language model"),
        ({"hidden_size": None}, [], "hidden_size is None, and not a whole number"),
        ({"intermediate_size": -1}, [], "cannot build"),
        ({"hidden_size": "4096"}, [], "hidden_size is '4096', and not a whole number"),
        ({"num_hidden_layers": 10**6}, [], "over 1024 layers"),
        ({}, ["--tp=3"], "--tp 3 does not divide the num_attention_heads of 32"),
    ],
)
def test_a_bad_model_gets_one_line(write, tmp_path, capsys, content, flags, message):
    if isinstance(content, str):
        (tmp_path / "config.json").write_text(content)
    elif content is not None:
        write(QWEN3_8B | content)
    assert main(["explain", str(tmp_path), "--gpu=h100", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("config", "status"), [(SMALL, 0), (SMALL | UNKNOWN, 2)])
def test_a_checkpoints_own_code_is_never_run(write, tmp_path, config, status):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    folder = write(config, auto_map=classes, _name_or_path=str(tmp_path))
    assert main(["explain", folder, "--gpu=h100"]) == status
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_error_says_what_to_install(write, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["explain", write(SMALL), "--gpu=h100"]) == 2
    assert "pip install transformers" in capsys.readouterr().err


def test_a_missing_folder_is_not_taken_for_a_hub_name(tmp_path, capsys):
    assert main(["explain", str(tmp_path / "absent")]) == 2
    assert "no such folder" in capsys.readouterr().err


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def quick_compiler(monkeypatch):
    """tests/cuda compiles every kernel for real."""
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: compiler.Compiled(b"cubin", ""))


def kernels_in(cache):
    return {path.name.partition("-")[0] for path in cache.iterdir()}


@pytest.mark.usefixtures("quick_compiler")
def test_compile_covers_each_route_and_adds_only_what_is_missing(write, cache, capsys, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear")
    command = ["compile", write(QWEN3_30B, tie_word_embeddings=True), "--gpu=h100"]
    assert main(command) == 0
    linear = {"decode_gemm", "sm90_packed_gemm", "sm90_prefill_gemm", "pack", "unpack", "lookup"}
    assert kernels_in(cache) == linear
    next(cache.iterdir()).write_bytes(b"cut short")
    assert main(command) == 0
    assert "; 1 of them are new" in capsys.readouterr().out
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear,packed-experts,gather,deterministic-linear")
    assert main([*command, "--tp=2"]) == 0
    experts = {"decode_experts", "sm90_experts", "experts_sort", "experts_sum"}
    experts |= {"experts_down_sum", "sm90_prefill_experts"}
    deterministic = {"reduce_partials", "sm90_gemm", "sm90_prefill_attention", "paged_attention"}
    deterministic |= {"attention_schedule", "attention_merge", "kv_write", "kv_unpack"}
    assert kernels_in(cache) == linear | experts | deterministic | {"gather"}


@pytest.mark.full
def test_compile_writes_cubins_with_no_gpu(write, cache):
    assert main(["compile", write(SMALL), "--gpu=h100"]) == 0
    assert {path.read_bytes()[32:36] for path in cache.iterdir()} == {b"\x7fELF"}


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(
    ("folder", "gpu", "message"),
    [("config.json/cache", "h100", "Cannot write"), ("off", "h100", "is off"), ("a", "cpu", "GPU")],
)
def test_compile_fails_where_it_would_leave_nothing(
    write, capsys, monkeypatch, folder, gpu, message
):
    monkeypatch.chdir(write(SMALL))
    monkeypatch.setenv("KERNEL_ROUTES_CACHE_DIR", folder)
    assert main(["compile", ".", "--gpu", gpu]) == 2
    assert message in capsys.readouterr().err
