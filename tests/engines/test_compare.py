"""The quality gate between real servers. One engine will do, as each start is slow."""

import json

import pytest
import torch

from engine_harness import checkpoints
from engine_harness.http_server import HttpServer
from kernel_routes.cli import main

pytestmark = pytest.mark.parametrize("engine", ["sglang"], indirect=True)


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


def test_a_lossless_route_is_admitted_and_perturbed_weights_are_rejected(
    engine, gpu, size, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model = write_model(tmp_path / "model", size)
    perturbed = write_model(tmp_path / "perturbed", size, noise=0.2)
    options = {"served_model_name": "tiny"} | ({"mem_fraction_static": 0.3} if gpu else {})
    with (
        HttpServer(engine, model, "off", gpu=gpu, **options) as baseline,
        HttpServer(engine, model, "packed-linear", gpu=gpu, **options) as lossless,
        HttpServer(engine, perturbed, "off", gpu=gpu, **options) as faulty,
    ):
        baseline.wait()

        def compare(candidate):
            candidate.wait()
            arguments = ["compare", baseline.url, f"{candidate.url}/v1", "--max-tokens=4", "--json"]
            return main(arguments), json.loads(capsys.readouterr().out)

        status, summary = compare(lossless)
        assert status == 0, summary
        assert "bits a weight" in lossless.log
        assert "bits a weight" not in baseline.log

        status, summary = compare(faulty)
        assert status == 1, summary
        assert "mean gap" in summary["reason"]
