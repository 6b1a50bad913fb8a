"""`explain MODEL --requests N --context N`, and the packed KV cache in `explain`."""

import json

import pytest

pytest.importorskip("torch")

from engine_harness.checkpoints import QWEN3_8B
from kernel_routes.cli import main
from support.estimates import explained

WEIGHTS = "packed-linear,norm-activation"
ALL = f"{WEIGHTS},packed-kv"
SHALLOW = QWEN3_8B | {"num_hidden_layers": 2}
# Microseconds for one Qwen3-8B layer on an H100 with cuBLAS and FlashAttention 3. Then the speed-up
# with packed weights, and with the packed cache too.
MEASURED = {
    (1, 1024): (170, 1.45, 1.55),
    (16, 1100): (197, 1.33, 1.50),
    (16, 8192): (350, 1.16, 1.38),
    (64, 1000): (269, 1.16, 1.32),
    (64, 4096): (529, 1.07, 1.30),
    (256, 2048): (916, 1.00, 1.23),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def write(config, routes=ALL):
        monkeypatch.setenv("KERNEL_ROUTES", routes)
        (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
        return str(tmp_path)

    return write


def load_of(model, requests, context, *flags):
    options = "--gpu=h100", "--requests", requests, "--context", context
    return explained(model, *options, *flags)["estimates"]["load"]


@pytest.mark.parametrize("load", MEASURED, ids=str)
def test_a_layers_time_is_the_measured_one(folder, load):
    def layer_microseconds(routes):
        one, two = (
            load_of(folder(QWEN3_8B | {"num_hidden_layers": layers}, routes), *load)["token_ms"]
            for layers in (1, 2)
        )
        return [1000 * (two[side] - one[side]) for side in ("stock", "routed")]

    measured, by_weights, by_both = MEASURED[load]
    found = [*layer_microseconds(WEIGHTS), layer_microseconds(ALL)[1]]
    assert found == pytest.approx([measured, measured / by_weights, measured / by_both], rel=0.06)


GDN_STATE = 32 * 128 * 128 * 4 + 8192 * 4 * 2
FP8 = {"quant_method": "fp8"}


@pytest.mark.parametrize(
    ("config", "ranks", "slots", "other_bytes", "slot_bytes"),
    [
        (SHALLOW, 1, 2 * 8 * 5000, 0, (512, 400)),
        (SHALLOW | {"quantization_config": FP8}, 1, 2 * 8 * 5000, 0, (512, 400)),
        (SHALLOW, 4, 2 * 2 * 5000, 0, (512, 400)),
        (SHALLOW, 16, 2 * 1 * 5000, 0, (512, 400)),
        ({"model_type": "mistral", "num_hidden_layers": 2}, 1, 2 * 8 * 4096, 0, (512, 400)),
        ({"model_type": "gpt_oss", "num_hidden_layers": 2}, 1, 8 * (128 + 5000), 0, (256, 208)),
        (
            {"model_type": "qwen3_5_text", "num_hidden_layers": 4},
            1,
            4 * 5000,
            3 * GDN_STATE,
            (1024, 784),
        ),
    ],
    ids=["dense", "fp8-weights", "tp-4", "replicated-heads", "window", "alternating", "hybrid"],
)
def test_the_cache_is_counted_by_layer(folder, config, ranks, slots, other_bytes, slot_bytes):
    found = load_of(folder(config), 3, 5000, "--tp", ranks)["cache_bytes"]
    assert [*found.values()] == [3 * (slots * size + other_bytes) for size in slot_bytes]


FP8_CACHE = {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("config", "gpu", "reason"),
    [
        ({"model_type": "deepseek_v3"}, "h100", "it uses MLA"),
        (SHALLOW | {"head_dim": 96}, "h100", "its head size is 96"),
        (SHALLOW | {"dtype": "float16"}, "h100", "its KV cache is in float16"),
        (SHALLOW | FP8_CACHE, "h100", "its KV cache is in float8"),
        ({"model_type": "gpt_oss"}, "a100", "which runs prefill"),
        ({"model_type": "opt"}, "h100", "opt models are not known"),
    ],
)
def test_a_declined_cache_has_its_reason_and_its_stock_size(folder, config, gpu, reason):
    model = folder(config | {"num_hidden_layers": 2}, "packed-kv")
    found = explained(model, "--gpu", gpu, "--context=100")
    route, load = found["routes"]["packed-kv"], found["estimates"]["load"]
    assert [reason in given for given in route["declined"].values()] == [True, True]
    assert route["served"] == []
    assert load["cache_bytes"]["stock"] == load["cache_bytes"]["routed"]
    assert load["speedup"] == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--requests=64 --context=4096", "at this load, decode is 1.2"),
        ("--requests=64 --context=8000", "does not fit in the stock server: some requests"),
        ("--requests=64 --context=16000", "does not fit in either server: some requests"),
        ("--context=1000000", "does not fit in either server: not even one"),
        ("--context=50000", "Its config has 40,960 positions"),
        ("--requests=8 --gpu=sm_90", "A time needs a GPU whose bandwidth is known"),
        ("--requests=8 --tp=2", "leaves out the ranks' all-reduces"),
    ],
)
def test_the_verdict_on_a_load(folder, capsys, flags, words):
    model = folder(QWEN3_8B | {"max_position_embeddings": 40960})
    assert main(["explain", model, "--gpu=h100", *flags.split()]) == 0
    assert words in capsys.readouterr().out


def test_without_a_load_the_keys_stay_and_the_packed_cache_counts(folder):
    weights, both = (explained(folder(QWEN3_8B, r), "--gpu=h100") for r in (WEIGHTS, ALL))
    assert [*both["estimates"]] == ["fits", "kv_tokens", "decode_speedup", "gains_from_overlap"]
    assert both["routed_bytes"] == weights["routed_bytes"]
    before, after = (found["estimates"]["kv_tokens"]["routed"] for found in (weights, both))
    assert 0.98 * 512 / 400 < after / before < 0.999 * 512 / 400  # Scratch takes a little.


@pytest.mark.parametrize("flag", ["--requests", "--context"])
@pytest.mark.parametrize("value", ["0", "-3", "4k", "1.5", "", "1" + 30 * "0"])
def test_a_bad_load_is_refused(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "model", f"{flag}={value}"])
    assert f"argument {flag}: expected 1 to" in capsys.readouterr().err


def test_a_load_needs_a_model(capsys):
    assert main(["explain", "--requests=8"]) == 2
    assert "need a MODEL" in capsys.readouterr().err
