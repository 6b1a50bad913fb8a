"""`explain MODEL` and `compile` on configs. tests/engines holds them against real starts."""

import json

import pytest

pytest.importorskip("torch")

from engine_harness.checkpoints import QWEN3_8B, QWEN3_MOE, SMALL
from kernel_routes.cli import main
from kernel_routes.cuda import compiler
from support.forecasts import explained

GIB = 2**30
QWEN3_30B = QWEN3_8B | QWEN3_MOE | {"hidden_size": 2048, "num_hidden_layers": 48}
QWEN3_30B |= {"num_key_value_heads": 4, "moe_intermediate_size": 768}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8}
FP8 = {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": ["lm_head"]}}


@pytest.fixture
def write(tmp_path):
    def write_config(config, **changes):
        (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config | changes))
        return str(tmp_path)

    return write_config


def test_an_8b_model_is_foreseen_as_it_was_measured_on_an_h100(write):
    found = explained(write(QWEN3_8B), "--gpu", "h100")
    assert len(found["routes"]["packed-linear"]["served"]) == 145
    assert found["weight_bytes"] == pytest.approx(2 * 8.19e9, rel=0.001)
    assert found["weight_bytes"] - found["routed_bytes"] == pytest.approx(3.39 * GIB, rel=0.01)
    tokens = found["estimates"]["kv_tokens"]
    assert tokens["routed"] - tokens["stock"] == pytest.approx(449_536 - 426_496, rel=0.02)
    assert found["estimates"]["decode_speedup"] == pytest.approx(16 / 12.16, rel=0.005)


@pytest.mark.parametrize(("dtype", "served"), [("bfloat16", 181), ("float16", 0)])
def test_auto_takes_norms_only_beside_packed_weights(write, dtype, served):
    found = explained(write(QWEN3_8B, dtype=dtype), "--gpu", "h100")
    assert len(found["routes"]["norm-activation"]["served"]) == served


@pytest.mark.parametrize(("routes", "served"), [("auto", 0), ("auto,packed-experts", 48)])
def test_experts_that_gain_less_are_served_by_name(write, routes, served, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", routes)
    found = explained(write(QWEN3_30B, num_experts=256, moe_intermediate_size=512), "--gpu=h100")
    assert len(found["routes"]["packed-experts"]["served"]) == served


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
    [(FP8, "little to gain", "1.04x"), ({"dtype": "float16"}, "nothing to gain", "1.00x")],
)
def test_where_there_is_little_to_gain_that_comes_first(write, capsys, changes, words, speedup):
    assert main(["explain", write(QWEN3_8B, **changes), "--gpu=h100"]) == 0
    shown = capsys.readouterr().out
    assert shown.index(words) < shown.index("packed-linear serves")
    assert f"at most {speedup}" in shown


def test_a_model_with_an_encoder_is_judged_by_its_language_model(write):
    inner = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    config = {"model_type": "gemma3", "text_config": inner | {"num_hidden_layers": 34}}
    found = explained(write(config), "--gpu=h100")
    assert found["weight_bytes"] == pytest.approx(2 * 3.88e9, rel=0.001)
    assert "not its encoders" in found["notes"][0]


def test_a_hub_name_fetches_the_config_alone(smollm2, monkeypatch):
    import huggingface_hub

    asked = []

    def download(*names):
        asked.append(names)
        return f"{smollm2}/{names[1]}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    found = explained("HuggingFaceTB/SmolLM2-135M-Instruct", "--gpu=cpu")
    assert asked == [("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")]
    assert found["weight_bytes"] == 2 * 134_515_008


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "has no config.json"),
        ('{"model_type": "qwen3",', [], "truncated or not JSON"),
        ("[]", [], "has no model_type"),
        ({"model_type": "rwkv\x1b[2J"}, [], r"layers of a 'rwkv\x1b[2J' model are not known"),
        ({"model_type": "rwkv"} | FP8, [], "little to gain"),
        ({"hidden_size": None}, [], "has no hidden_size"),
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
    linear = {"linear", "gemm_packed", "pack", "unpack", "lookup"}
    assert kernels_in(cache) == linear
    next(cache.iterdir()).write_bytes(b"cut short")
    assert main(command) == 0
    assert "; 1 of them are new" in capsys.readouterr().out
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear,packed-experts,gather,deterministic-linear")
    assert main([*command, "--tp=2"]) == 0
    experts = {"experts", "experts_hopper", "experts_sort", "experts_sum"}
    experts |= {"experts_down_sum", "experts_spread"}
    assert kernels_in(cache) == linear | experts | {"gather", "join", "gemm_hopper"}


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
