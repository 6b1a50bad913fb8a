"""Tiny models with an EAGLE or MTP head that agrees with them, unless its attention is wrong.

Only a model's last layer adds to the residual stream, and the head is a copy of that layer. The
head never sees a prompt's first token, so it misses now and then. Each writer returns the folders
of the model and of its head.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from engine_harness import hybrid_checkpoints
from support.packed_kv import write_family

LAYERS = 8  # EAGLE-3 reads three of them.
HYBRID_INTERVAL = 4  # One in so many layers has attention.
_LAST = f"model.layers.{LAYERS - 1}."
_HIDDEN = 256
_KV_HEADS = 2
_GROUP = 2
_EMBEDDING = 2**-6  # The magnitude of each element, so that the first norm only scales.
_KEEP_EMBEDDING = torch.eye(_HIDDEN, 2 * _HIDDEN)  # It drops the model's hidden state.
_QKV = tuple(f"self_attn.{name}_proj.weight" for name in "qkv")


def _save(folder, tensors):
    folder.mkdir(exist_ok=True)
    tensors = {name: tensor.bfloat16().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _favor_own_token(layer, head_size):
    """So that the newest slot, which a head writes as it drafts, gets much of the attention."""
    keys = layer["self_attn.k_proj.weight"].view(_KV_HEADS, head_size, _HIDDEN)
    queries = layer["self_attn.q_proj.weight"].view(_KV_HEADS, _GROUP, -1, _HIDDEN)
    keys += 0.4 * queries[:, :, :head_size].sum(1)  # Qwen3.5's other rows are gates.


def _write_model(folder, family, head_size, **settings):
    """Returns its tensors, and those of its last layer."""
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": _HIDDEN, "head_dim": head_size}
    sizes |= {"num_key_value_heads": _KV_HEADS, "num_attention_heads": _KV_HEADS * _GROUP}
    write_family(folder, family, **sizes | settings)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight")):
            tensor *= 16 if name.startswith(_LAST) else 0  # Attention then decides the token.
        elif name.endswith("down_proj.weight") and not name.startswith(_LAST):
            tensor *= 0
        elif "embed_tokens" in name:
            tensor.copy_(_EMBEDDING * tensor.sign())
    last = {name.removeprefix(_LAST): t for name, t in tensors.items() if name.startswith(_LAST)}
    _favor_own_token(last, head_size)
    _save(folder, tensors)
    return tensors, last


def _write_head(folder, model, tensors, architecture, **settings):
    _save(folder, tensors)
    config = json.loads((model / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "architectures": [architecture]}
    config |= {"draft_vocab_size": config["vocab_size"]}
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def _prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def write_eagle(folder, engine):
    model = folder / "model"
    _, layer = _write_model(model, "llama", 64)
    del layer["input_layernorm.weight"]  # EAGLE has none, so its scale moves into the projections.
    layer |= {name: layer[name] / _EMBEDDING for name in _QKV}
    head = _prefixed("layers.0.", layer) | {"fc.weight": _KEEP_EMBEDDING}
    if engine == "sglang":
        head["fc.bias"] = torch.zeros(_HIDDEN)
    architecture = "LlamaForCausalLMEagle" if engine == "sglang" else "LlamaForCausalLM"
    return model, _write_head(folder / "head", model, head, architecture)


def write_eagle3(folder):
    model = folder / "model"
    tensors, layer = _write_model(model, "llama", 64)
    layer |= {name: layer[name].float() @ _KEEP_EMBEDDING for name in _QKV}
    layer["hidden_norm.weight"] = torch.ones(_HIDDEN)
    head = _prefixed("midlayer.", layer) | {"fc.weight": torch.zeros(_HIDDEN, 3 * _HIDDEN)}
    head["lm_head.weight"] = tensors["lm_head.weight"]
    # The next draft step's residual starts as this norm's output, which must not sway it.
    head["norm.weight"] = torch.full([_HIDDEN], 2**-10)
    architecture = "LlamaForCausalLMEagle3"
    return model, _write_head(folder / "head", model, head, architecture, norm_output=True)


def write_mtp(folder, *, is_hybrid):
    """Qwen3.5, whose checkpoint holds its head."""
    settings = {"mtp_num_hidden_layers": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    settings |= hybrid_checkpoints.layers(LAYERS, HYBRID_INTERVAL if is_hybrid else 1)
    tensors, layer = _write_model(folder, "qwen3_5_text", 256, **settings)
    head = _prefixed("layers.0.", layer) | {"fc.weight": _EMBEDDING * _KEEP_EMBEDDING}
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    head |= {f"{name}.weight": torch.zeros(_HIDDEN) for name in norms}  # They scale by 1 + weight.
    _save(folder, tensors | _prefixed("mtp.", head))
    return folder, folder
