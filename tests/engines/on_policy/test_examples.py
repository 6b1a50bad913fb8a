"""The manual's request and the example's loop, on real servers."""

import json
import re
import subprocess

import pytest
import torch

from engine_harness import checkpoints, seeded_weights, settings
from engine_harness.http_server import HttpServer
from engine_harness.launch import find_python
from kernel_routes.transformers import patch, token_logprobs

pytest.importorskip("transformers")

from support.on_policy import SIZES, load


def write_with_a_tokenizer(folder):
    checkpoints.write_qwen(folder, SIZES["qwen3"], 0)
    seeded_weights.write_tokenizer(folder, SIZES["qwen3"]["vocab_size"])


@pytest.mark.full
def test_the_manuals_request_over_http(engine, gpu, forks, place, tmp_path):
    write_with_a_tokenizer(tmp_path)
    prompt = [785, 226, 374]
    request = {"model": str(tmp_path), "prompt": prompt, "max_tokens": 8, "temperature": 1.0}
    request |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    with HttpServer(engine, tmp_path, "on-policy", gpu=gpu, forks=forks) as server:
        server.wait()
        (choice,) = server.post("/v1/completions", request)["choices"]
    ids = torch.tensor([prompt + choice["token_ids"]], device=place)
    scores = token_logprobs(patch(load(tmp_path, place), engine), ids)[0, len(prompt) - 1 :]
    assert len(scores) == 8
    assert scores.tolist() == choice["logprobs"]["token_logprobs"]


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_the_example_keeps_equal_bits_as_it_learns(engine, gpu, pytestconfig, tmp_path):
    write_with_a_tokenizer(tmp_path)
    arguments = json.dumps(settings.small_server(engine, gpu=gpu))
    script = pytestconfig.rootpath / "examples" / "rl_loop.py"
    flags = "--model", tmp_path, "--steps", "3", "--tokens", "4", "--arguments", arguments
    environment = settings.environment(engine, tmp_path, gpu=gpu) | {"KERNEL_ROUTES": "on-policy"}
    printed = subprocess.check_output(
        [find_python(engine), script, *flags], env=environment, text=True, timeout=600
    )
    assert re.findall(r"equal bits (\d+) of (\d+)", printed) == [("32", "32")] * 3
