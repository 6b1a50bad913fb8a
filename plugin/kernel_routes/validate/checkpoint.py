"""Reads a safetensors checkpoint from a folder or the Hugging Face Hub, a tensor at a time."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from torch import Tensor
from tqdm import tqdm

from kernel_routes.errors import CheckpointError
from kernel_routes.files import is_lfs_pointer, read_text

_INDEX = "model.safetensors.index.json"
_MOST_JSON_BYTES = 256 << 20  # An index names every expert's tensors.
_OTHER_FORMATS = {
    ".gguf": "is quantized (GGUF); only unquantized safetensors can be checked",
    ".bin": "holds PyTorch pickle files; save it as safetensors first",
}


@dataclass(frozen=True)
class Checkpoint:
    files: dict[Path, dict[str, str]]  # File -> tensor name -> safetensors dtype.

    def __len__(self) -> int:
        return sum(map(len, self.files.values()))

    def only(self, wanted: Callable[[str], object]) -> "Checkpoint":
        return Checkpoint(
            {
                path: {name: kind for name, kind in dtypes.items() if wanted(name)}
                for path, dtypes in self.files.items()
            }
        )

    def _walk(self, label: str) -> Iterator[tuple[str, Any]]:
        """The names of the BF16 tensors, each with its open file, under a progress bar."""
        with tqdm(total=len(self), desc=label, unit=" tensors") as progress:
            for path, dtypes in self.files.items():
                with safetensors.safe_open(path, "pt") as file:
                    for name, kind in dtypes.items():
                        if kind == "BF16":
                            yield name, file
                        progress.update()

    def read(self, label: str) -> Iterator[tuple[str, Tensor]]:
        return ((name, file.get_tensor(name)) for name, file in self._walk(label))

    def read_matrices(self, label: str) -> Iterator[tuple[str, Tensor]]:
        """The matrices, and those of a stack one by one."""
        for name, file in self._walk(label):
            stored = file.get_slice(name)
            shape = stored.get_shape()
            if len(shape) == 2 and all(shape):
                yield name, stored[:]
            elif len(shape) == 3 and all(shape):
                yield from ((name, stored[i]) for i in range(shape[0]))


def is_of_experts(name: str) -> bool:
    """Whether a tensor belongs to a mixture's routed experts. One may hold gigabytes."""
    return bool(re.search(r"\.experts\.|\.block_sparse_moe\.(input|output)_linear\.", name))


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, most_bytes=_MOST_JSON_BYTES))
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return content


def _is_deepseek_v4(folder: Path) -> bool:
    """It is published quantized, but its auxiliary projections are BF16."""
    return _read_json(folder / "config.json").get("model_type") == "deepseek_v4"


def _refuse_quantized(model: str, folder: Path) -> None:
    config = {} if _is_deepseek_v4(folder) else _read_json(folder / "config.json")
    for section in (config, config.get("text_config")):
        settings = section.get("quantization_config") if isinstance(section, dict) else None
        if settings:
            method = settings.get("quant_method", "unknown") if isinstance(settings, dict) else "?"
            raise CheckpointError(
                f"{model} is quantized ({method}); only unquantized BF16 weights can be packed."
            )


def _download(model: str) -> Path:
    def fetch(*patterns: str) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns)))
        except Exception as error:  # The hub's errors share no base across its releases.
            cause = str(error).strip().split("\n")[0]
            raise CheckpointError(
                f"{model} is not a folder, and could not be fetched from the hub: {cause}"
            ) from error

    # The small files first: they may show that the large ones are of no use.
    folder = fetch("config.json", _INDEX)
    _refuse_quantized(model, folder)
    return fetch(*(_shard_names(folder) or ["*.safetensors"]))


def _weight_map(folder: Path) -> dict[str, str]:
    """Tensor name -> file, if there is an index."""
    if not (folder / _INDEX).exists():
        return {}
    weight_map = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{folder / _INDEX} has no weight_map.")
    return {tensor: str(file) for tensor, file in weight_map.items()}


def _shard_names(folder: Path) -> list[str]:
    return sorted(set(_weight_map(folder).values()))


def _weight_files(model: str, folder: Path) -> list[Path]:
    # Hidden files are archivers' own, such as macOS's ._model.safetensors.
    names = set(_shard_names(folder) or (path.name for path in folder.glob("[!.]*.safetensors")))
    for name in list(names):  # Shards state their number, even where the index is lost.
        if match := re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)", name):
            numbers = range(1, int(match[4]) + 1)
            if not (folder / _INDEX).exists():
                names |= {f"{match[1]}{n:0{len(match[2])}}{match[3]}" for n in numbers}
    if missing := sorted(name for name in names if not (folder / name).is_file()):
        raise CheckpointError(f"{model} is incomplete: {', '.join(missing[:5])} is missing.")
    if not names:
        for suffix, problem in _OTHER_FORMATS.items():
            if any(folder.glob(f"[!.]*{suffix}")):
                raise CheckpointError(f"{model} {problem}.")
        raise CheckpointError(f"{model} holds no .safetensors file.")
    return [folder / name for name in sorted(names)]


def _dtypes(path: Path) -> dict[str, str]:
    if path.suffix in _OTHER_FORMATS:
        raise CheckpointError(f"{path} {_OTHER_FORMATS[path.suffix]}.")
    try:
        if is_lfs_pointer(path):
            raise CheckpointError(f"{path} is a Git LFS pointer. Run: git lfs pull")
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error


def open_checkpoint(model: str) -> Checkpoint:
    """Reads every file's header, so that a bad checkpoint fails before any work is done."""
    if not model.strip():
        raise CheckpointError("The model's name is empty.")
    path = Path(os.path.expanduser(model))
    if path.is_file():
        files = [path]
        listed = {}
    else:
        if not path.is_dir():
            if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
                raise CheckpointError(f"{model} is missing: there is no such folder or file.")
            path = _download(model)
        _refuse_quantized(model, path)
        files = _weight_files(model, path)
        listed = _weight_map(path)

    checkpoint = Checkpoint({file: _dtypes(file) for file in files})
    dtypes = {name: kind for names in checkpoint.files.values() for name, kind in names.items()}
    if missing := listed.keys() - dtypes.keys():
        name = min(missing)
        raise CheckpointError(f"{model} is incomplete: {name} is missing from {listed[name]}.")
    if not _is_deepseek_v4(path):
        for name, kind in dtypes.items():
            if name.endswith("weight") and kind not in ("BF16", "F16", "F32", "F64"):
                raise CheckpointError(f"{model} is quantized: {name} is {kind}.")
    if "BF16" not in dtypes.values():
        found = ", ".join(sorted(set(dtypes.values()))) or "no"
        raise CheckpointError(f"{model} holds {found} tensors; only BF16 weights can be packed.")
    return checkpoint
