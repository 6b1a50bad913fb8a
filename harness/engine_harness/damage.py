"""Small faults in a model's weights, which `compare` must catch."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor


def _to_int8_and_back(weight: Tensor) -> None:
    step = weight.float().abs().amax(1, keepdim=True) / 127
    weight.copy_((weight / step).round() * step)


# Whether it hits every linear layer or one, and what it does in place.
KINDS: dict[str, tuple[bool, Callable[[Tensor], object]]] = {
    "scaled-layer": (False, lambda weight: weight.mul_(1.1)),
    "two-bits": (True, lambda weight: weight.view(torch.int16).bitwise_and_(~3)),
    "lost-columns": (False, lambda weight: weight[:, -64:].zero_()),
    "int8": (True, _to_int8_and_back),
}


def write(folder: Path, source: Path, kind: str) -> Path:
    """A copy of a one-file checkpoint. The one layer is the middle block's down projection."""
    is_everywhere, spoil = KINDS[kind]
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    linear = [name for name in tensors if name.endswith("_proj.weight")]
    middle = sum("down_proj" in name for name in linear) // 2
    damaged = linear if is_everywhere else [f"model.layers.{middle}.mlp.down_proj.weight"]
    for name in damaged:
        spoil(tensors[name])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_reordered(folder: Path, source: Path) -> Path:
    """The same function with its hidden columns shuffled, so that every sum takes another order."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(tensors["model.norm.weight"]), generator=generator)
    for name, tensor in tensors.items():
        if "o_proj" in name or "down_proj" in name:
            tensors[name] = tensor[order]
        elif not name.endswith(("bias", "q_norm.weight", "k_norm.weight")):
            tensors[name] = tensor[..., order]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
