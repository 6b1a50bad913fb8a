"""Builds a config's Transformers model on the meta device. No code of the checkpoint is run."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from huggingface_hub import constants as hub_constants
from torch import nn

from kernel_routes.errors import CheckpointError, ConfigError
from kernel_routes.planning.config import Config

# With these, Transformers would load a quantizer, remote code or a kernel from the hub.
_DROPPED = ("quantization_config", "compression_config", "auto_map")
_DROPPED_ENDINGS = ("attn_implementation", "experts_implementation")
_SIZES = ("hidden_size", "vocab_size", "num_attention_heads", "num_hidden_layers")
_LARGEST = 1 << 24
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class MetaModel:
    whole: nn.Module
    decoder: nn.Module  # The language model, without its head.
    head: nn.Module
    text_config: Any  # Transformers' config of the language model.
    lacks_encoders: bool  # Transformers knows only the language model.


def _cleaned(values: dict[str, Any], source: str) -> dict[str, Any]:
    """A copy without the dropped settings. Refuses a depth with which a build would never end."""
    kept = {}
    for key, value in values.items():
        if key in _DROPPED or key.endswith(_DROPPED_ENDINGS):
            continue
        is_depth = key.endswith(("_layers", "n_layer", "depth")) and type(value) is int
        if is_depth and value > _MOST_LAYERS:
            raise CheckpointError(f"{source} has over {_MOST_LAYERS} layers: {key} is {value}.")
        kept[key] = _cleaned(value, source) if isinstance(value, dict) else copy.deepcopy(value)
    return kept


def _check_sizes(values: dict[str, Any], source: str) -> None:
    for key in _SIZES:
        value = values.get(key, 1)  # Transformers has a default, which the engines take too.
        if type(value) is not int or not 1 <= value <= _LARGEST:
            raise CheckpointError(
                f"In the config of {source}, {key} is {value!r}, "
                f"and not a whole number from 1 to {_LARGEST}."
            )


def _config_class(transformers: Any, values: dict[str, Any]) -> Any:
    """Kimi-K2 has a type of its own, and DeepSeek V3's architecture. The engines go by that."""
    model_type = str(values.get("model_type"))
    if model_type == "mistral" and "layer_types" in values:
        model_type = "ministral"  # As AutoConfig decides for both engines.
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    architectures = values.get("architectures")
    if isinstance(architectures, list) and architectures:
        model_class = getattr(transformers, str(architectures[0]), None)
        return getattr(model_class, "config_class", None)
    return None


@contextlib.contextmanager
def _quiet_and_offline() -> Iterator[None]:
    """Some families fetch kernels from the hub as they are imported, or advise on running them."""
    was_offline = hub_constants.HF_HUB_OFFLINE
    was_disabled = logging.root.manager.disable
    hub_constants.HF_HUB_OFFLINE = True
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        hub_constants.HF_HUB_OFFLINE = was_offline
        logging.disable(was_disabled)


def _construct(transformers: Any, config_class: Any, values: dict[str, Any]) -> Any:
    settings = config_class.from_dict(values | {"model_type": config_class.model_type})
    if config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    elif config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForCausalLM
    else:
        raise ValueError("it is no causal language model")
    with torch.device("meta"):
        return auto.from_config(
            settings, trust_remote_code=False, attn_implementation="eager", dtype=torch.bfloat16
        )


@_quiet_and_offline()
def build(config: Config) -> MetaModel:
    try:
        import transformers
    except ImportError as error:
        raise ConfigError(
            f"A model's layers come from Transformers, which cannot be imported ({error}). "
            "Run this in the engine's environment, or `pip install transformers`."
        ) from error
    release = f"Transformers {transformers.__version__}"
    model_type = config.values["model_type"]
    values = _cleaned(config.values, config.source)
    inner = values["text_config"] if isinstance(values.get("text_config"), dict) else values
    _check_sizes(inner, config.source)
    lacks_encoders = _config_class(transformers, values) is None
    if lacks_encoders:
        values = inner
    if (config_class := _config_class(transformers, values)) is None:
        raise CheckpointError(
            f"{release} does not know the {model_type!r} family, and a checkpoint's own code is "
            "never run. Upgrade Transformers, or read a server's report."
        )
    try:
        model = _construct(transformers, config_class, values)
    except Exception as error:  # Each family fails in its own way on a bad value.
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"{release} cannot build {config.source} as a {model_type!r} model: {cause}"
        ) from error
    head = model.get_output_embeddings()
    decoder = model.get_decoder()
    has_table = any(isinstance(module, nn.Embedding) for module in decoder.modules())
    if not (has_table and isinstance(head, nn.Linear)) or model.config.is_encoder_decoder:
        raise CheckpointError(f"A {model_type!r} model is no decoder with one LM head.")
    text_config = model.config.get_text_config()
    return MetaModel(model, decoder, head, text_config, lacks_encoders)
