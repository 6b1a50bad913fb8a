"""Has vLLM read the files that a trainer reads, where a checkpoint also has Mistral's format."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernel_routes.engines.hooks import Hook

Original = Callable[..., Any]


def _has_only_mistrals_config(
    original: Original,
    model_name_or_path: str,
    revision: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> bool:
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    if not original(model_name_or_path, revision, *args, **kwargs):
        return False
    return not file_or_path_exists(model_name_or_path, "config.json", revision)


def _prepare_weights(original: Original, loader: Any, *args: Any, **kwargs: Any) -> Any:
    """This loader's "auto" is "hf", unless it finds Mistral's consolidated weights."""
    if loader.load_config.load_format == "auto":
        loader.load_config = replace(loader.load_config, load_format="hf")
    return original(loader, *args, **kwargs)


HOOKS = (
    Hook(
        "vllm.transformers_utils.config:is_mistral_model_repo",
        _has_only_mistrals_config,
        ("model_name_or_path", "revision"),
    ),
    Hook(
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights",
        _prepare_weights,
    ),
)
