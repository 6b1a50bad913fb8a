"""The quality gate between real servers. Starts are slow, and SGLang can swap weights over HTTP."""

import re

import pytest
import torch

from engine_harness import checkpoints
from engine_harness.http_server import HttpServer
from kernel_routes.cli import main

pytestmark = pytest.mark.parametrize("engine", ["sglang"], indirect=True)
KEY = "made-up-for-this-test"


def write_model(folder, size, noise=0.0):
    """With a tokenizer of one token a byte, and fillers for the rest of the vocabulary."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    generator = torch.Generator().manual_seed(1)

    def edit(name, weight):
        if name == "lm_head.weight":
            weight *= 8  # Logits then spread as a trained model's do.
        elif "mlp" in name:
            weight *= 1 + noise * torch.randn(weight.shape, generator=generator)

    checkpoints.write_qwen(folder, size, seed=0, edit=edit)
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    names += [f"w{i}" for i in range(size["vocab_size"] - len(names) - 1)] + ["<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def assert_metrics(server, updates):
    """These are SGLang's only HTTP servers in the tests, so its /metrics is checked here."""
    found = {name: float(value) for name, value in map(str.split, server.metrics())}

    def of(name, route="packed-linear"):
        return found[f'kernel_routes_{name}{{rank="0",replica="0",route="{route}"}}']

    names = "on", "layers_served", "layers_declined", "weight_updates"
    assert [*map(of, names), of("on", "gather")] == [1, 5, 0, updates, 0]
    assert of("saved_bytes") > 300_000
    assert found['kernel_routes_served_share{rank="0",replica="0"}'] > 0.99


def test_a_lossless_route_is_admitted_and_perturbed_weights_are_rejected(
    engine, gpu, forks, size, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model = write_model(tmp_path / "model", size)
    perturbed = write_model(tmp_path / "perturbed", size, noise=0.2)
    options = {"served_model_name": "tiny"} | ({"mem_fraction_static": 0.3} if gpu else {})
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("CANDIDATE_API_KEY", raising=False)
    options |= {"api_key": KEY, "admin_api_key": KEY}  # SGLang updates weights for admins only.
    options["enable_metrics"] = True
    with (
        HttpServer(engine, model, "off", gpu=gpu, forks=forks, **options) as baseline,
        HttpServer(engine, model, "packed-linear", gpu=gpu, forks=forks, **options) as candidate,
    ):
        baseline.wait()
        candidate.wait()

        def compare(*flags):
            status = main(["compare", baseline.url, candidate.url, "--max-tokens=4", *flags])
            return status, capsys.readouterr().out

        status, shown = compare()
        assert status == 0, shown
        # The report counts the layers whose op has been called.
        assert re.search(r"^packed-linear +5 of 5 +0 ", candidate.log, re.M), candidate.log
        assert "packed-linear" not in baseline.log
        assert baseline.metrics() == []
        assert_metrics(candidate, updates=0)

        update = {"model_path": str(perturbed), "load_format": "safetensors"}
        candidate.post("/update_weights_from_disk", update)
        assert_metrics(candidate, updates=1)
        status, shown = compare(f"--candidate-model={perturbed}")  # An update renames the model.
        assert status == 1, shown
        assert "Rejected. The mean gap" in shown
