"""SGLang's own config classes for the hybrid families, which read a file unlike Transformers'."""

from typing import Any

from kernel_routes.errors import RouteError
from kernel_routes.layers.gdn import layer as delta_nets
from kernel_routes.models.common import matching


def _rope_of(entries: dict[str, Any]) -> dict[str, Any]:
    return entries.get("rope_scaling") or entries.get("rope_parameters") or {}


def _read_again(settings: Any) -> Any:
    """The language model's config, in Transformers' class of the same name."""
    import transformers

    kind = getattr(transformers, type(matching.text_config(settings.hf_config)).__name__)
    saved, _ = kind.get_config_dict(settings.model_path, revision=settings.revision)
    overrides = settings.model_override_args
    if matching.is_wrapper(settings.hf_config):
        saved, overrides = saved["text_config"], overrides.get("text_config", {})
    # As for SGLang's other families, an override that leaves rope_theta out keeps the saved one.
    rope = {"rope_scaling": None, "rope_parameters": _rope_of(saved) | _rope_of(overrides)}
    return kind(**saved | overrides | rope)


def follow_transformers(settings: Any) -> None:
    """Gives SGLang's ModelConfig the trainer's RoPE, and refuses it if its layers are others."""
    config = matching.text_config(settings.hf_config)
    if delta_nets.layout_of(config) is None:
        return
    trainers = _read_again(settings)
    config.rope_parameters = trainers.rope_parameters
    if matching.hybrid_layer_types(config) != trainers.layer_types:
        raise RouteError(
            "A trainer cannot match this model: SGLang orders its layers by "
            "full_attention_interval, and its layer_types give another order."
        )
