"""on-policy in SGLang."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.errors import RouteError
from kernel_routes.layers.attention import layer, sglang_layers
from kernel_routes.layers.linear.sglang import tp_transport
from kernel_routes.models.common import matching
from kernel_routes.routes.on_policy import engine_model, model, sglang_config, sglang_updates

Original = Callable[..., Any]
_SPARE_POSITIONS = 64  # The overlapped scheduler runs a step past a request's end.
_WRAPPERS = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")
_OUTSIDE_CACHES = (
    "enable_flexkv",
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
    "radix_cache_backend",
)


def _resolve_arguments(original: Original, arguments: Any) -> Any:
    """Turns deterministic inference on before SGLang derives other defaults. The CPU has none."""
    if arguments.device != "cpu" and not getattr(arguments, "_resolution_finished", False):
        arguments.enable_deterministic_inference = True
    # Their class can leave its tower out, but SGLang does not list them for that flag.
    listed = getattr(arguments, "LANGUAGE_MODEL_ONLY_ARCHITECTURES", ())
    type(arguments).LANGUAGE_MODEL_ONLY_ARCHITECTURES = tuple(dict.fromkeys((*listed, *_WRAPPERS)))
    return original(arguments)


def _seed(original: Original, req: Any, deterministic: bool) -> Any:
    """Deterministic inference gives all requests one seed, so a prompt's samples would be equal."""
    return original(req, deterministic and model.running() is None)


def _sampling_defaults(original: Original, model_config: Any) -> dict[str, Any]:
    """Keeps only the generation config's settings that leave the log-probabilities alone."""
    defaults = original(model_config)
    return {name: defaults[name] for name in ("top_k", "top_p", "min_p") if name in defaults}


def _forward(
    module: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any, **_: Any
) -> Tensor:
    """Gemma 3 passes its own angles too."""
    return layer.find(module).run(module, hidden_states, positions, forward_batch)


class _OurLogSoftmax(TorchFunctionMode):
    """Replaces torch's log-softmax, which SGLang calls in the middle of long methods."""

    def __init__(self, route: model.OnPolicy) -> None:
        super().__init__()
        self._route = route

    def __torch_function__(
        self, function: Original, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.log_softmax, torch.nn.functional.log_softmax):
            return self._route.log_softmax(args[0])
        return function(*args, **(kwargs or {}))


def _scoring(original: Original, *args: Any, **kwargs: Any) -> Any:
    if (route := model.running()) is None:
        return original(*args, **kwargs)
    with _OurLogSoftmax(route):
        return original(*args, **kwargs)


def _score_prompt(original: Original, processor: Any, *args: Any, **kwargs: Any) -> Any:
    if model.running():
        processor.enable_fast_input_logprobs = False  # As in the invariant mode.
    return _scoring(original, processor, *args, **kwargs)


def _sample(
    original: Original,
    sampler: Any,
    logits_output: Any,
    sampling_info: Any,
    return_logprob: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    args = sampler, logits_output, sampling_info, return_logprob, *args
    if not return_logprob or (route := model.running()) is None:
        return original(*args, **kwargs)
    sampler.enable_deterministic = True  # Or it would take the log of its probabilities.
    calls = route.calls[model.LOG_SOFTMAX]
    tokens = _scoring(original, *args, **kwargs)
    if route.calls[model.LOG_SOFTMAX] == calls:
        raise RouteError(f"{model.NAME} cannot match a trainer: this sampler has no log-softmax.")
    return tokens


_SCORES = "sglang.srt.layers.logprob_processor"
HOOKS = (
    Hook("sglang.srt.server_args:ServerArgs.resolve_once", _resolve_arguments),
    Hook(
        "sglang.srt.configs.model_config:ModelConfig.get_default_sampling_params",
        _sampling_defaults,
    ),
    Hook("sglang.srt.sampling.sampling_params_pool:_seed", _seed, ("req", "deterministic")),
    Hook(
        "sglang.srt.layers.sampler:Sampler.forward",
        _sample,
        ("logits_output", "sampling_info", "return_logprob"),
    ),
    Hook(f"{_SCORES}:InputLogprobProcessor.forward", _score_prompt),
    Hook(f"{_SCORES}:OutputLogprobProcessor.compute_logprobs_only", _scoring),
    *sglang_updates.HOOKS,
)


def check_settings(runner: Any) -> None:
    from sglang.srt import runtime_context as context
    from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled

    sglang_config.follow_transformers(runner.model_config)
    settings = context.get_exec()
    cache = context.get_model().kv_cache_dtype
    dtype = runner.model_config.dtype
    is_plain_cache = cache == "auto" or (cache in ("bf16", "bfloat16") and dtype == torch.bfloat16)
    memory = context.get_memory()
    is_wrapper = matching.is_wrapper(runner.model_config.hf_config)
    refused = {
        "image inputs: add --language-model-only": is_wrapper
        and not runner.model_config.is_lm_only,
        "quantization": runner.model_config.quantization,
        f"--kv-cache-dtype {cache}": not is_plain_cache,
        "--rl-on-policy-target": settings.deterministic.rl_on_policy_target,
        "--enable-nvidia-megakernel": settings.kernel.enable_nvidia_megakernel,
        "--enable-torch-compile": settings.graph.enable_torch_compile,
        "LoRA": context.get_lora().enable_lora or context.get_lora().lora_paths,
        "speculative decoding": not runner.spec_algorithm.is_none(),
        "pipeline parallelism": context.get_parallel().pp_size > 1,
        "disaggregation": context.get_disagg().disaggregation_mode != "null",
        "a second tier of KV cache, which outlives a weight update": any(
            getattr(memory, setting) for setting in _OUTSIDE_CACHES
        ),
    }
    model.check_settings("sglang", runner.model_config.hf_config, dtype, refused)
    is_eager = runner.device != "cuda" or cuda_graph_fully_disabled()
    flags = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"
    model.check_fingerprints(None if is_eager else flags)


def choose_attention(loaded: LoadedModel) -> bool:
    """Gives back a window that SGLang's model drops. Another route then replaces the backend."""
    config = matching.text_config(loaded.runner.model_config.hf_config)
    if "sglang" in matching.decoder_of(config).drops_window:
        for name, block in model.attention_blocks(loaded):
            if window := matching.window(config, model.layer_index(name)):
                block.attn.sliding_window_size = window - 1  # It leaves the query's own token out.
    return False


def _describe(module: Any) -> tuple[Original, int, int]:
    return _forward, module.attn.tp_q_head_num, module.attn.tp_k_head_num


def _read_attention(block: Any) -> engine_model.Attention:
    attn = block.attn
    window = sglang_layers.softmax_of(attn).window
    is_causal = attn.attn_type.value == "decoder"
    return engine_model.Attention(attn.scaling, is_causal, window, attn.logit_cap or None)


def _read_experts(mlp: Any) -> engine_model.Experts:
    router = mlp.topk.topk_config
    return engine_model.Experts(mlp.experts.num_experts, router.top_k, router.renormalize)


def _read_logits(processor: Any) -> engine_model.Logits:
    vocab_size = processor.valid_vocab_size or processor.vocab_size
    scale = 1.0 if processor.logit_scale is None else processor.logit_scale
    return engine_model.Logits(vocab_size, scale, processor.final_logit_softcapping or None)


def attach(route: str, loaded: LoadedModel) -> model.OnPolicy:
    from sglang.srt.runtime_context import process_model_config

    settings = process_model_config()
    sglang_config.follow_transformers(settings)
    length = settings.context_len + _SPARE_POSITIONS
    readers = engine_model.Readers(_read_attention, _read_experts, _read_logits)
    attached = model.OnPolicy(
        loaded, settings.hf_config, length, tp_transport(loaded), _describe, readers
    )
    config = matching.text_config(settings.hf_config)
    if matching.decoder_of(config).scales_embedding:
        # Transformers rounds the scale to the model's type, and SGLang does not.
        embedding: Any = loaded.model.get_submodule("model.embed_tokens")
        embedding.embed_scale = float(torch.tensor(embedding.embed_scale, dtype=settings.dtype))
    return attached
