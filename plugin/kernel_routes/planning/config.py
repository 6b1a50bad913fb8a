"""A model's config.json, from a folder or the Hugging Face Hub. No weight is fetched."""

import fnmatch
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_routes import files
from kernel_routes.errors import CheckpointError

_NAME = "config.json"
_EXEMPTIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_LARGEST = 1 << 24
# Transformers leaves an inner config's defaults out of the file, and Gemma 3 relies on these.
_INNER_DEFAULTS = {
    "gemma3_text": {"vocab_size": 262208, "head_dim": 256}
    | {"num_attention_heads": 8, "num_key_value_heads": 4}
}


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int
    exempt: tuple[str, ...]  # Patterns of the layers that keep the model's type.

    def covers(self, layer: str) -> bool:
        patterns = (each.removeprefix("re:").replace(".*", "*").rstrip("$") for each in self.exempt)
        return not any(fnmatch.fnmatchcase(f".{layer}.", f"*{each}.*") for each in patterns)


@dataclass(frozen=True)
class Config:
    source: str
    values: dict[str, Any]  # The language model's, laid over those of any model around it.
    has_encoder: bool = False

    def count(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """Under the first of these names that is given."""
        name = next((name for name in names if self.values.get(name) is not None), names[0])
        value = default if self.values.get(name) is None else self.values[name]
        if value is None:
            raise CheckpointError(f"The config of {self.source} has no {name}.")
        if type(value) is not int or not least <= value <= _LARGEST:
            raise CheckpointError(
                f"In the config of {self.source}, {name} is {value!r}, "
                f"and not a whole number from {least} to {_LARGEST}."
            )
        return value

    def optional(self, *names: str) -> int:
        return self.count(*names, default=0, least=0)

    def listed(self, name: str) -> list[Any]:
        if not isinstance(found := self.values.get(name) or [], list):
            raise CheckpointError(f"In the config of {self.source}, {name} is not a list.")
        return found

    @property
    def model_type(self) -> str:
        return str(self.values.get("model_type"))

    @property
    def dtype(self) -> str | None:
        named = self.values.get("dtype") or self.values.get("torch_dtype")
        return named and str(named).removeprefix("torch.")

    @property
    def quantization(self) -> Quantization | None:
        if not isinstance(settings := self.values.get("quantization_config"), dict):
            return None
        # Each method has its own way to name its width.
        is_narrow = re.search(r'fp4|int4|bits?": 4|4bit": true', json.dumps(settings).lower())
        lists = (settings[name] for name in _EXEMPTIONS if isinstance(settings.get(name), list))
        exempt = tuple(str(pattern) for patterns in lists for pattern in patterns)
        return Quantization(str(settings.get("quant_method")), 4 if is_narrow else 8, exempt)


def _fetch(model: str) -> Path:
    import huggingface_hub

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise CheckpointError(f"{model!r} is missing: there is no such folder or file.")
    try:
        return Path(huggingface_hub.hf_hub_download(model, _NAME))
    except Exception as error:  # The hub's errors share no base across its releases.
        cause = str(error).strip().split("\n")[0]
        raise CheckpointError(
            f"{model} is not a folder, and the hub gave no {_NAME} for it: {cause}"
        ) from error


def read(model: str) -> Config:
    path = Path(os.path.expanduser(model))
    if not (model and path.exists()):
        path = _fetch(model)
    elif path.is_dir() or path.suffix != ".json":
        folder = path if path.is_dir() else path.parent
        if not (path := folder / _NAME).is_file():
            raise CheckpointError(f"{folder} has no {_NAME}, which gives the model's shapes.")
    try:
        values = json.loads(files.read_text(path))
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or not JSON: {error}") from error
    if not isinstance(values, dict) or "model_type" not in values:
        raise CheckpointError(f"{path} is no Transformers config: it has no model_type.")
    if not isinstance(inner := values.get("text_config"), dict):
        return Config(model, values)
    defaults = _INNER_DEFAULTS.get(str(inner.get("model_type")), {})
    given = {name: value for name, value in inner.items() if value is not None}
    return Config(model, defaults | values | given, has_encoder=True)
