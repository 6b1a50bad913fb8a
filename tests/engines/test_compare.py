"""The quality gate between real servers. Starts are slow, and SGLang can swap weights over HTTP."""

import re
from pathlib import Path

import pytest

from engine_harness import checkpoints, damage
from engine_harness.http_server import HttpServer
from kernel_routes.cli import main

IN_SGLANG = pytest.mark.parametrize("engine", ["sglang"], indirect=True)
SIXTEEN_AT_ONCE = {"max_running_requests": 16, "max_total_tokens": 2048}
KEY = "made-up-for-this-test"


def write_model(folder, size):
    """With a tokenizer of one token a byte, and fillers for the rest of the vocabulary."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    def edit(name, weight):
        if name == "lm_head.weight":
            weight *= 128 / size["hidden_size"] ** 0.5  # Logits then spread as trained ones do.

    checkpoints.write_qwen(folder, size, seed=0, edit=edit)
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    names += [f"w{i}" for i in range(size["vocab_size"] - len(names) - 1)] + ["<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def assert_metrics(server, updates):
    """These are SGLang's only HTTP servers in the tests, so its /metrics is checked here."""
    found = {name: float(value) for name, value in map(str.split, server.metrics())}

    def of(name, route="packed-linear"):
        return found[f'kernel_routes_{name}{{rank="0",replica="0",route="{route}"}}']

    names = "on", "layers_served", "layers_declined", "weight_updates"
    assert [*map(of, names), of("on", "gather")] == [1, 25, 0, updates, 0]
    assert of("saved_bytes") > 300_000
    assert found['kernel_routes_served_share{rank="0",replica="0"}'] > 0.99


@IN_SGLANG
def test_a_lossless_route_is_admitted_and_int8_weights_are_rejected(
    engine, gpu, forks, size, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # Rounding noise takes a few layers to build up.
    model = write_model(tmp_path / "model", size | {"num_hidden_layers": 6})
    perturbed = damage.write(tmp_path / "perturbed", model, "int8")
    options = {"served_model_name": "tiny"} | ({"mem_fraction_static": 0.3} if gpu else {})
    monkeypatch.setenv("BASELINE_API_KEY", KEY)
    monkeypatch.setenv("CANDIDATE_API_KEY", KEY)
    options |= {"api_key": KEY, "admin_api_key": KEY}  # SGLang updates weights for admins only.
    options |= {"enable_metrics": True, **SIXTEEN_AT_ONCE}
    with (
        HttpServer(engine, model, "off", gpu=gpu, forks=forks, **options) as baseline,
        HttpServer(engine, model, "packed-linear", gpu=gpu, forks=forks, **options) as candidate,
    ):
        baseline.wait()
        candidate.wait()

        def compare(*flags):
            sizes = "--max-tokens=16", "--concurrency=16"
            status = main(["compare", baseline.url, candidate.url, *sizes, *flags])
            return status, capsys.readouterr().out

        status, shown = compare()
        assert status == 0, shown
        assert "would have been caught" in shown
        # The report counts the layers whose op has been called.
        assert re.search(r"^packed-linear +25 of 25 +0 ", candidate.log, re.M), candidate.log
        assert "packed-linear" not in baseline.log
        assert baseline.metrics() == []
        assert_metrics(candidate, updates=0)

        update = {"model_path": str(perturbed), "load_format": "safetensors"}
        candidate.post("/update_weights_from_disk", update)
        assert_metrics(candidate, updates=1)
        status, shown = compare(f"--candidate-model={perturbed}")  # An update renames the model.
        assert status == 1, shown
        assert "Rejected. The repeated error" in shown


@IN_SGLANG
@pytest.mark.full
def test_on_a_trained_model_small_damage_is_told_from_another_order_of_summation(
    engine, gpu, forks, smollm2, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BASELINE_API_KEY", KEY)
    monkeypatch.setenv("CANDIDATE_API_KEY", KEY)
    source = Path(smollm2)
    models = {kind: damage.write(tmp_path / kind, source, kind) for kind in damage.KINDS}
    models["reordered"] = damage.write_reordered(tmp_path / "reordered", source)
    options = {"api_key": KEY, "admin_api_key": KEY, **SIXTEEN_AT_ONCE}
    options |= {"mem_fraction_static": 0.3} if gpu else {}
    statuses = {}
    with (
        HttpServer(engine, source, "off", gpu=gpu, forks=forks, **options) as baseline,
        HttpServer(engine, source, "off", gpu=gpu, forks=forks, **options) as candidate,
    ):
        baseline.wait()
        candidate.wait()
        for kind, model in models.items():
            candidate.post("/update_weights_from_disk", {"model_path": str(model)})
            flags = f"--candidate-model={model}", "--concurrency=16"
            statuses[kind] = main(["compare", baseline.url, candidate.url, *flags])
    assert statuses == dict.fromkeys(damage.KINDS, 1) | {"reordered": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_on_a_gpu_auto_is_admitted_and_int8_weights_are_rejected(
    engine, gpu, tmp_path, monkeypatch
):
    """At a real model's widths, since they decide which kernels the stock engine takes."""
    monkeypatch.chdir(tmp_path)
    size = checkpoints.QWEN3_8B | {"num_hidden_layers": 6, "vocab_size": 2048}
    model = write_model(tmp_path / "model", size)
    options = {"served_model_name": "model", "max_model_len": 256, "max_num_seqs": 16}
    options |= {"max_num_batched_tokens": 1024, "no_enable_prefix_caching": True}
    options |= {"variables": {"VLLM_SERVER_DEV_MODE": "1"}}
    with (
        HttpServer(engine, model, "off", gpu=gpu, **options) as baseline,
        HttpServer(engine, model, "auto", gpu=gpu, **options) as candidate,
    ):
        update = {"weights_path": str(damage.write(tmp_path / "int8", model, "int8"))}
        baseline.wait()
        candidate.wait()

        def compare(name, concurrency):
            flags = f"--concurrency={concurrency}", f"--output={name}-{concurrency}.json"
            return main(["compare", baseline.url, candidate.url, *flags])

        lossless = [compare("auto", concurrency) for concurrency in (4, 16)]
        candidate.post("/collective_rpc", {"method": "reload_weights", "kwargs": update})
        rounded = [compare("int8", concurrency) for concurrency in (4, 16)]
        labels = '{rank="0",replica="0",route="packed-linear"}'
        assert f"kernel_routes_weight_updates{labels} 1.0" in candidate.metrics()
    assert (lossless, rounded) == ([0, 0], [1, 1])
