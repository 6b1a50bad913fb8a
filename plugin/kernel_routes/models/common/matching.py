"""Which configs have the same computation on an on-policy server and in the trainer."""

from typing import Any

from kernel_routes import models
from kernel_routes.models.common.spec import Decoder, ExpertBlock, Windows

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SLIDING = "sliding_attention"
LINEAR, FULL = "linear_attention", "full_attention"
# As `Decoder.engine_only_settings`, for every family.
_ENGINE_ONLY_SETTINGS: dict[str, object] = {
    "is_causal": True,
    "dual_chunk_attention_config": None,
    "logit_scale": 1,
    "final_logit_softcapping": None,
    "rope_is_neox_style": True,
}


def decoder_of(config: Any) -> Decoder:
    """For a config that `unsupported_reason` accepts."""
    decoder = models.find(config.model_type).on_policy
    assert decoder is not None
    return decoder


def is_wrapper(config: Any) -> bool:
    model_type = getattr(config, "model_type", None)
    return any(model_type in family.wrapper_types for family in models.families())


def text_config(config: Any) -> Any:
    """The language model's config, if this is a wrapper whose text is matched."""
    return config.text_config if is_wrapper(config) else config


def hybrid_layer_types(config: Any) -> list[str]:
    """SGLang's own config classes keep only the interval."""
    if types := getattr(config, "layer_types", None):
        return list(types)
    numbers = range(1, config.num_hidden_layers + 1)
    return [LINEAR if number % config.full_attention_interval else FULL for number in numbers]


def is_delta_net(config: Any, layer: int) -> bool:
    return decoder_of(config).delta_net is not None and hybrid_layer_types(config)[layer] == LINEAR


def rope_settings(config: Any, layer: int) -> Any:
    """The part of `rope_parameters` that holds for that layer, if there is one."""
    settings = getattr(config, "rope_parameters", None)
    if settings and decoder_of(config).windows is Windows.BY_LAYER_TYPE:
        return settings.get(config.layer_types[layer])
    if settings and (share := decoder_of(config).rotary_share):
        # For text, the three positions of M-RoPE are equal.
        of_text = {name: value for name, value in settings.items() if "mrope" not in name}
        return {"partial_rotary_factor": getattr(config, "partial_rotary_factor", share)} | of_text
    return settings


def window(config: Any, layer: int) -> int | None:
    """The keys that a query of that layer sees, its own included. None is all of them."""
    windows = decoder_of(config).windows
    if windows is Windows.REFUSED:
        return None
    if windows is Windows.BY_LAYER_TYPE and config.layer_types[layer] != _SLIDING:
        return None
    size: int | None = config.sliding_window
    return size


def _has_refused_window(config: Any, decoder: Decoder) -> bool:
    if decoder.windows is not Windows.REFUSED or not getattr(config, "sliding_window", None):
        return False
    switch = decoder.sliding_window_switch
    return switch is None or bool(getattr(config, switch, True))


def unsupported_rope_reason(settings: Any, *, may_be_partial: bool = False) -> str | None:
    if not settings:
        return "its config has no rope_parameters, which take Transformers 5 or later"
    kind = settings.get("rope_type")
    if kind not in ROPE_TYPES:
        return f"its RoPE type is {kind}, and not {', '.join(ROPE_TYPES)}"
    if kind != "default" and not settings.get("factor"):
        return f"its {kind} RoPE names no factor"
    is_partial = settings.get("partial_rotary_factor", 1) != 1
    if (is_partial and not may_be_partial) or "mrope_section" in settings:
        return "its RoPE does not turn the whole head by one position"
    return None


def _unsupported_delta_net_reason(config: Any) -> str | None:
    layer_types = hybrid_layer_types(config)
    if other := set(layer_types) - {LINEAR, FULL}:
        return f"it has layers of {min(other)}"
    if FULL not in layer_types:
        return "it has no layer of full attention"
    if config.linear_key_head_dim != config.linear_value_head_dim:
        return "the keys and values of its gated delta nets differ in size"
    if getattr(config, "output_gate_type", None) not in (None, "silu", "swish"):
        return "its config sets output_gate_type, which only the engines read"
    if getattr(config, "linear_allow_neg_eigval", False):
        return "its config sets linear_allow_neg_eigval, which only vLLM reads"
    return None


def matched_types() -> list[str]:
    """Of whole checkpoints. Another wrapper around a matched language model is not among them."""
    families = (family for family in models.families() if family.on_policy)
    return [name for family in families for name in (*family.model_types, *family.wrapper_types)]


def unmatched_type_reason(model_type: str) -> str:
    return f"its type is {model_type}, and the matched ones are {', '.join(matched_types())}"


def unsupported_tie_reason(config: Any, engine: str) -> str | None:
    """For a config that `unsupported_reason` accepts."""
    is_tied = bool(config.tie_word_embeddings)
    if decoder_of(config).fixed_ties.get(engine, is_tied) == is_tied:
        return None
    served, trained = ("untied", "tied") if is_tied else ("tied", "untied")
    return f"the head is {served} in the engine, and {trained} in Transformers"


def unsupported_reason(config: Any) -> str | None:
    """Why a model of this Transformers config cannot be matched, if it cannot."""
    model_type = str(getattr(config, "model_type", None))
    decoder = models.find(model_type).on_policy
    if decoder is None:
        return unmatched_type_reason(model_type)
    if getattr(config, "quantization_config", None):
        return "it is quantized"
    if (activation := getattr(config, decoder.activation_setting)) != decoder.activation:
        return f"its activation is {activation}, not {decoder.activation}"
    if _has_refused_window(config, decoder):
        return "its attention has a sliding window"
    if decoder.delta_net and (reason := _unsupported_delta_net_reason(config)):
        return reason
    engine_only = {**_ENGINE_ONLY_SETTINGS, **decoder.engine_only_settings}
    if decoder.experts is ExpertBlock.QWEN3:
        engine_only["shared_expert_intermediate_size"] = 0
    for name, usual in engine_only.items():
        if getattr(config, name, usual) not in (usual, None):
            return f"its config sets {name}, which only the engines read"
    for layer in range(config.num_hidden_layers):
        settings = rope_settings(config, layer)
        if reason := unsupported_rope_reason(settings, may_be_partial=bool(decoder.rotary_share)):
            return reason
    return None
