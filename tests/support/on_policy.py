"""Tiny models of each family, and comparisons of a real server with a patched trainer."""

import random

import pytest
import torch
from safetensors.torch import save_file

import transformers
from engine_harness import checkpoints
from engine_harness.launch import EngineStoppedError
from engine_harness.rollouts import Rollouts
from kernel_routes.transformers import token_logprobs

_SIZE = checkpoints.TINY | {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 128}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 24}
# The root of its hidden size is no BF16 number, and its two layers differ in window and RoPE.
_GEMMA3 = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "hidden_size": 384}
_GEMMA3 |= {"head_dim": 256, "query_pre_attn_scalar": 168, "tie_word_embeddings": True}
_GEMMA3 |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SIZES = {
    "gemma3": _SIZE | _GEMMA3,
    "llama": _SIZE | checkpoints.LLAMA | {"head_dim": 64, "rope_parameters": _LLAMA3_ROPE},
    "mistral": _SIZE | _MISTRAL,
    "qwen2": _SIZE | {"head_dim": 64},
    "qwen3": _SIZE | checkpoints.QWEN3 | {"tie_word_embeddings": True},
    "qwen3_moe": _SIZE | checkpoints.QWEN3_MOE | {"num_experts_per_tok": 4, "norm_topk_prob": True},
}


def load(folder, place):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model.to(place)


def prompts_of(*lengths):
    """They share their starts, which a prefix cache finds."""
    generator = random.Random(0)
    shared = generator.choices(range(1000), k=max(lengths))
    return [shared[: length - 3] + generator.choices(range(1000), k=3) for length in lengths]


def assert_matches(server, model, prompts, tokens, temperature=1.0, **sampling):
    batch = Rollouts.sample(server, prompts, tokens, temperature, model.device, **sampling)
    scores = token_logprobs(model, batch.input_ids, batch.attention_mask, temperature, **sampling)
    assert (batch.differing(scores), len(batch.logprobs)) == (0, len(prompts) * tokens)
    return batch, scores


def assert_stock_differs(folder, batch):
    with torch.no_grad():
        logits = load(folder, batch.input_ids.device)(batch.input_ids).logits[:, :-1]
    scores = torch.stack(
        [
            row.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            for row, ids in zip(logits, batch.input_ids, strict=True)
        ]
    )
    assert batch.differing(scores) > len(batch.logprobs) / 2
    assert (scores[batch.is_sampled] - batch.logprobs).abs().mean() < 0.1


def assert_every_layer_ran(server, ranks, *routes):
    reports = server.call("reports")
    assert len(reports) == ranks
    for report in reports:
        assert set(report["routes"]) >= {"on-policy", "norm-activation", *routes}
        for name, found in report["routes"].items():
            assert all(found["calls"].values()), (name, found["calls"])
        assert sum("self_attn" in name for name in report["routes"]["on-policy"]["calls"]) > 1
        assert "log-softmax" in report["routes"]["on-policy"]["calls"]
    return reports


def assert_stops(server, reason):
    with pytest.raises(EngineStoppedError):
        server.call("reports")
    assert reason in server.log


def step_and_push(server, model, batch, scores, folder):
    """Each gradient is applied as it arrives, so that a large model never holds them all."""

    def apply_gradient(parameter):
        parameter.data.add_(parameter.grad.sign_(), alpha=1e-3)
        parameter.grad = None

    before = model.lm_head.weight.detach().clone()
    hooks = [each.register_post_accumulate_grad_hook(apply_gradient) for each in model.parameters()]
    scores[batch.is_sampled].mean().backward()
    for hook in hooks:
        hook.remove()
    assert not torch.equal(model.lm_head.weight, before)
    model.save_pretrained(folder)
    server.call("push", str(folder), "disk")


def perturb(model):
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=5e-3)


def write_tensors(folder, model, tensors=None):
    """By default its state dict: with fused experts, and a tied weight under both names."""
    model.config.save_pretrained(folder)
    tensors = model.state_dict() if tensors is None else tensors
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return str(folder)
