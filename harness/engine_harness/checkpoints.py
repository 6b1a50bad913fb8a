"""Seeded Qwen, Llama and Gemma checkpoints with Gaussian weights, which pack as trained ones do."""

import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
QWEN3_8B = QWEN3 | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN3_4B = QWEN3_8B | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN3_30B_A3B = (QWEN3_8B | QWEN3_MOE) | {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# Qwen2, for its biases.
TINY = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
}
# On a GPU, packed-linear declines layers as narrow as TINY's.
SMALL = TINY | {"hidden_size": 640, "intermediate_size": 640, "num_attention_heads": 10}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "attention_bias": True}
TINY_LLAMA = TINY | LLAMA | {"num_hidden_layers": 2}


def _mlp(prefix: str, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def _shapes(size: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden = size["hidden_size"]
    inner = size["intermediate_size"]
    head = size["head_dim"]
    queries = head * size["num_attention_heads"]
    keys = head * size["num_key_value_heads"]
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    attention["o"] = (hidden, queries)
    mlp = _mlp("mlp", hidden, inner)
    if experts := size.get("num_experts"):
        mlp = {"mlp.gate.weight": (experts, hidden)}
        for i in range(experts):
            mlp |= _mlp(f"mlp.experts.{i}", hidden, size["moe_intermediate_size"])
    layer = {
        **{f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()},
        **mlp,
        **{f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")},
    }
    biased = "qkv" if size["model_type"] == "qwen2" else "qkvo" * size.get("attention_bias", False)
    layer |= {f"self_attn.{name}_proj.bias": attention[name][:1] for name in biased}
    if size.get("mlp_bias"):
        layer |= {name.replace("weight", "bias"): shape[:1] for name, shape in mlp.items()}
    is_gemma = size["model_type"] == "gemma3_text"
    if is_gemma:
        layer |= {f"{name}_feedforward_layernorm.weight": (hidden,) for name in ("pre", "post")}
    if is_gemma or size["model_type"].startswith("qwen3"):
        layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    table = size["vocab_size"], hidden
    return {
        "model.embed_tokens.weight": table,
        **{
            f"model.layers.{i}.{name}": shape
            for i in range(size["num_hidden_layers"])
            for name, shape in layer.items()
        },
        "model.norm.weight": (hidden,),
        **({} if size.get("tie_word_embeddings") else {"lm_head.weight": table}),
    }


def write_qwen(
    folder: Path,
    size: dict[str, Any],
    seed: int,
    device: str = "cpu",
    edit: Callable[[str, Tensor], object] = lambda name, tensor: None,
) -> Path:
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, shape in _shapes(size).items():
        values = 0.02 * torch.randn(shape, generator=generator, device=device)
        values = (values + 1 if "norm" in name else values).bfloat16()
        edit(name, values)
        tensors[name] = values
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = {
        "dtype": "bfloat16",
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config | size))
    return folder


def write_shuffled(folder: Path, source: Path) -> Path:
    """The same checkpoint with a file for each tensor, so that loaders meet them in any order."""
    tensors = list(load_file(source / "model.safetensors").items())
    random.Random(0).shuffle(tensors)
    folder.mkdir(parents=True)
    shutil.copy(source / "config.json", folder)
    for i, (name, tensor) in enumerate(tensors):
        save_file({name: tensor}, folder / f"part-{i:04}.safetensors")
    return folder


def write_lora(folder: Path, size: dict[str, Any], rank: int = 8) -> Path:
    """An adapter on the first layer's down projection, strong enough to change the output."""
    generator = torch.Generator().manual_seed(0)
    prefix = "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {"A": (rank, size["intermediate_size"]), "B": (size["hidden_size"], rank)}
    tensors = {
        f"{prefix}.lora_{name}.weight": (0.1 * torch.randn(shape, generator=generator)).bfloat16()
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 3 * rank}
    config |= {"target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
