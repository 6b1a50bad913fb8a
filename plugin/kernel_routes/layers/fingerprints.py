"""A fingerprint of each op's result for each token, taken at the same points on both sides."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.errors import RouteError
from kernel_routes.layers import naming

Sink = Callable[[str, Tensor], None]  # Takes a point's name, and a row for each token.
LAST_NORM, HEAD = "model.norm", "lm_head"
_NOTES = "_kernel_routes_notes"
# By a module's own name: the points in its result. An engine's fused layer has two.
_OF_OUTPUTS = {
    "input_layernorm": ("input_layernorm",),
    "q_norm": ("q_norm",),
    "k_norm": ("k_norm",),
    "o_proj": ("o_proj",),
    "post_attention_layernorm": ("post_attention_layernorm",),
    "pre_feedforward_layernorm": ("pre_feedforward_layernorm",),
    "post_feedforward_layernorm": ("post_feedforward_layernorm",),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_proj": ("gate_proj",),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
    "gate": ("gate",),
    "shared_expert_gate": ("shared_expert_gate",),
    "out_proj": ("out_proj",),
    "experts": ("experts",),
    "norm": ("norm",),
}
_OF_INPUTS = {"o_proj": "attention", "down_proj": "activation"}


def of_rows(rows: Tensor) -> list[int]:
    """Rows that differ in one value have different fingerprints. Zeros of both signs are one."""
    bits = (rows.detach().float().cpu() + 0.0).view(torch.int32).long()
    factors = torch.arange(bits.shape[1]).mul(2654435761).remainder(1 << 30) * 2 + 1
    found: list[int] = (bits * factors).sum(1).tolist()
    return found


def note(module: nn.Module, **tensors: Tensor) -> None:
    """Records results inside an attention block, which no module returns."""
    if (notes := getattr(module, _NOTES, None)) is not None:
        for name, tensor in tensors.items():
            notes(name, tensor)


def watch(model: nn.Module, sink: Sink) -> Callable[[], None]:
    """Sends every point to the sink, and returns a function that stops this."""

    def send(parent: str, name: str, value: Any) -> None:
        sink(f"{parent}.{name}", value[0] if isinstance(value, tuple) else value)

    def after(parent: str, names: tuple[str, ...], _: nn.Module, __: Any, result: Any) -> None:
        whole = result[0] if isinstance(result, tuple) else result
        for name, part in zip(names, whole.chunk(len(names), dim=-1), strict=True):
            send(parent, name, part)

    def before(parent: str, name: str, _: nn.Module, arguments: Any) -> None:
        send(parent, name, arguments)

    # At the first norm, since an engine may scale the embedding outside its module.
    first_norm = model.get_submodule("model.layers.0.input_layernorm")
    handle = first_norm.register_forward_pre_hook(partial(before, "model", "embed_tokens"))
    undo: list[Callable[[], object]] = [handle.remove]
    seen = set()
    for path, module in naming.named_modules(model):
        parent, _, name = path.rpartition(".")
        if module in seen and name != "self_attn":
            continue
        seen.add(module)
        if name == "mlp" and any(key.startswith("shared_expert") for key in module._modules):
            undo.append(module.register_forward_hook(partial(after, parent, (name,))).remove)
        if name == "experts" and getattr(module, "shared_experts", None) is not None:
            continue  # In vLLM, the result includes the shared expert's.
        if name in _OF_INPUTS:
            handle = module.register_forward_pre_hook(partial(before, parent, _OF_INPUTS[name]))
            undo.append(handle.remove)
        if name in _OF_OUTPUTS:
            handle = module.register_forward_hook(partial(after, parent, _OF_OUTPUTS[name]))
            undo.append(handle.remove)
        if name == "self_attn":
            vars(module)[_NOTES] = partial(send, path)
            undo.append(partial(delattr, module, _NOTES))

    def stop() -> None:
        for step in undo:
            step()

    return stop


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


class Writer:
    """Keeps one rank's fingerprints of the latest request: a line for each step, or its logits."""

    def __init__(self, model: nn.Module, folder: Path, rank: int, ranks: int) -> None:
        self._path = file_of(folder, rank)
        self._ranks = ranks
        self._step: dict[str, Any] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._path.write_text("")
        except OSError as error:
            raise RouteError(f"Fingerprints cannot be written to {folder}: {error}") from error
        model.get_submodule("model.embed_tokens").register_forward_pre_hook(self._begin)
        watch(model, self._take)

    def _begin(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._step = {"ranks": self._ranks, "ids": arguments[0].flatten().tolist(), "points": {}}

    def _take(self, name: str, values: Tensor) -> None:
        if not self._step:  # A warm-up that starts from embeddings.
            return
        if name.endswith(".positions"):
            self._step["positions"] = values.tolist()
            return
        rows = values.reshape(len(self._step["ids"]), -1)
        self._step["points"][name] = [rows.shape[1], of_rows(rows)]
        if name == LAST_NORM:
            is_new_request = self._step["positions"][0] == 0
            self._write(self._step, "w" if is_new_request else "a")
            self._step = {}

    def take_logits(self, logits: Tensor) -> None:
        if len(logits) == 1:  # Then they are the last token's.
            self._write({HEAD: of_rows(logits)[0]}, "a")

    def _write(self, line: dict[str, Any], mode: str) -> None:
        with self._path.open(mode) as file:
            file.write(json.dumps(line) + "\n")
