"""Tiny models for packed-kv's engine tests, and their float64 log-probabilities."""

import random
import zlib

import torch

from engine_harness import checkpoints
from transformers import AutoConfig, AutoModelForCausalLM

ROUTE = "packed-kv"
TOLERANCE = 2**-4
STORY = (
    "The lighthouse keeper counted the ships each evening, and wrote their names in a blue book. "
    "One winter the fog stayed for nine days, so that he could only listen for their bells. "
    "On the tenth morning the wind turned, and he climbed the stairs to see what had changed. "
)


def prompts_of(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, 1000) for _ in range(length)] for length in lengths]


def _sharpen(name, tensor):
    """So that a wrong or missing key changes the output."""
    if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
        tensor *= 4


def _overflow(name, tensor):
    """A quarter of the values' channels are far too small. Each head has other ones."""
    _sharpen(name, tensor)
    if "v_proj" in name:
        generator = torch.Generator().manual_seed(
            zlib.crc32(name.replace("bias", "weight").encode())
        )
        tensor[torch.rand(len(tensor), generator=generator) < 0.25] *= 2**-40


def write_overflowing(folder, size):
    return checkpoints.write_qwen(folder, size | {"num_hidden_layers": 2}, seed=0, edit=_overflow)


def write_family(folder, family, **settings):
    """Its every token overflows too."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    sizes |= {"vocab_size": 1024, "max_position_embeddings": 4096}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    for name, parameter in model.named_parameters():
        _overflow(name, parameter.data)
        if name.endswith("sinks"):
            parameter.data.normal_(mean=2)
    if interval := settings.get("full_attention_interval"):
        model.config.full_attention_interval = interval  # Transformers drops it; SGLang reads it.
    model.bfloat16().save_pretrained(folder)
    return folder


def largest_error(folder, prompts, run):
    """Of a driver's log-probabilities, against the model in float64 on the same tokens."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )
    errors = []
    for prompt, steps in zip(prompts, run, strict=True):
        tokens = prompt + [next(iter(step)) for step in steps]
        with torch.no_grad():
            exact = model(torch.tensor([tokens])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        for step, row in zip(steps, exact, strict=False):
            errors += [abs(value - float(row[token])) for token, value in step.items()]
    return max(errors)


def calls_of(server):
    """For each rank, by layer."""
    return [report["routes"][ROUTE]["calls"] for report in server.call("reports")]


def assert_serves(server, model, prompts, tokens=4, layers=2, tolerance=TOLERANCE):
    """Prefill's attention is never in a graph, so every layer counts a call."""
    before = calls_of(server)
    run = server.call("log_probabilities", prompts, tokens)
    assert largest_error(model, prompts, run) < tolerance
    for old, new in zip(before, calls_of(server), strict=True):
        assert len(new) == layers
        assert all(new[name] > old[name] for name in new)
    return run
