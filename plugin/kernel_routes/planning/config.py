"""A model's config files, from a folder or the Hugging Face Hub. No weight is fetched."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_routes import files
from kernel_routes.errors import CheckpointError
from kernel_routes.planning import quantization
from kernel_routes.planning.quantization import Quantization

_NAME = "config.json"
_MODELOPT_FILE = "hf_quant_config.json"
# Where the engines look for a quantization that config.json lacks -> the method that writes it.
_QUANTIZATION_FILES = {
    _MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
    "quant_model_description.json": "modelslim",
}
_KV_CACHE_SETTINGS = ("kv_cache_quant_algo", "kv_cache_scheme")


@dataclass(frozen=True)
class Config:
    source: str
    values: dict[str, Any]  # Of config.json.
    quantization: Quantization | None
    quantizes_kv_cache: bool = False

    @property
    def dtype(self) -> str | None:
        for values in (self.values, _text_values(self.values)):
            if named := values.get("dtype") or values.get("torch_dtype"):
                return str(named).removeprefix("torch.")
        return None


def _text_values(values: dict[str, Any]) -> dict[str, Any]:
    inner = values.get("text_config")
    return inner if isinstance(inner, dict) else {}


def _fetch(model: str) -> Path:
    """The folder that holds the model's config files."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise CheckpointError(f"{model!r} is missing: there is no such folder or file.")
    disable_progress_bars()
    names = [_NAME, *_QUANTIZATION_FILES]
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=names))
    except Exception as error:  # The hub's errors share no base across its releases.
        cause = str(error).strip().split("\n")[0]
        raise CheckpointError(
            f"{model} is not a folder, and the hub gave no {_NAME} for it: {cause}"
        ) from error


def _untag_float(values: dict[str, Any]) -> Any:
    """Transformers saves an infinity as an object, since JSON has none."""
    return float(str(values["__float__"])) if values.keys() == {"__float__"} else values


def _read_json(path: Path) -> Any:
    try:
        return json.loads(files.read_text(path), object_hook=_untag_float)
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or not JSON: {error}") from error


def _as_settings(found: Any, path: Path) -> dict[str, Any]:
    """ModelOpt may keep its settings one level down."""
    if not isinstance(found, dict):
        raise CheckpointError(f"The quantization in {path} is not a JSON object.")
    nested = found.get("quantization")
    if isinstance(nested, dict):
        return {"quant_method": "modelopt"} | found | nested
    return found


def _find_quantization(path: Path, values: dict[str, Any]) -> tuple[dict[str, Any], Path]:
    """The settings and their file. It looks where the engines do, in their order."""
    inline = (
        values.get("quantization_config")
        or _text_values(values).get("quantization_config")
        or values.get("compression_config")
    )
    settings = _as_settings(inline, path) if inline else {}
    # A config under another name is not its folder's.
    names = _QUANTIZATION_FILES if path.name == _NAME else ()
    name = next((name for name in names if path.with_name(name).is_file()), None)
    # ModelOpt's own file may hold the lists of layers that config.json leaves out.
    is_modelopt = "modelopt" in str(settings.get("quant_method", "modelopt"))
    if name and (not settings or (is_modelopt and name == _MODELOPT_FILE)):
        path = path.with_name(name)
        beside = _as_settings(_read_json(path), path)
        settings = {"quant_method": _QUANTIZATION_FILES[name]} | beside | settings
    return settings, path


def _parse_quantization(settings: dict[str, Any], path: Path) -> Quantization | None:
    try:
        return quantization.parse(settings) if settings else None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"The quantization in {path} cannot be read: {cause}.") from error


def read(model: str) -> Config:
    path = Path(os.path.expanduser(model))
    if not (model and path.exists()):
        path = _fetch(model)
    if path.is_dir() or path.suffix != ".json":
        folder = path if path.is_dir() else path.parent
        path = folder / _NAME
        if not path.is_file():
            raise CheckpointError(f"{folder} has no {_NAME}, which gives the model's shapes.")
    values = _read_json(path)
    if not isinstance(values, dict) or "model_type" not in values:
        raise CheckpointError(f"{path} is no Transformers config: it has no model_type.")
    settings, path = _find_quantization(path, values)
    quantizes_kv_cache = any(settings.get(key) for key in _KV_CACHE_SETTINGS)
    return Config(model, values, _parse_quantization(settings, path), quantizes_kv_cache)
