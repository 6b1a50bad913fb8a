"""The settings of TRL and of its server under which both compute the same bits."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from kernel_routes.errors import RouteError
from kernel_routes.transformers import towers

# GRPOConfig's own fields that are matched, or that change no log-probability. Any other must keep
# its default. What TrainingArguments' fields do to the model is caught by the model's own checks.
_FREE_FIELDS = {
    *("model_init_kwargs", "trust_remote_code", "disable_dropout", "cast_lm_head_to_fp32"),
    *("num_generations", "num_generations_eval", "max_completion_length", "shuffle_dataset"),
    *("generation_batch_size", "steps_per_generation", "num_iterations", "pad_to_multiple_of"),
    *("temperature", "top_k", "top_p", "min_p", "generation_kwargs", "chat_template_kwargs"),
    *("use_vllm", "vllm_mode", "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_group_port"),
    *("vllm_structured_outputs_regex", "vllm_gpu_memory_utilization", "vllm_max_model_length"),
    *("vllm_tensor_parallel_size", "max_tool_calling_iterations", "ds3_gather_for_generation"),
    *("beta", "delta", "loss_type", "importance_sampling_level", "off_policy_mask_threshold"),
    *("reward_weights", "multi_objective_aggregation", "scale_rewards", "router_aux_loss_coef"),
    *("mask_truncated_completions", "use_bias_correction_kl", "sync_ref_model"),
    *("top_entropy_quantile", "use_adaptive_entropy", "num_completions_to_print"),
    "cache_implementation",
}
_FREE_PREFIXES = (
    *("vllm_server_", "vllm_importance_sampling_", "ref_model_", "log_"),
    *("epsilon", "entropy_", "sapo_", "vespo_"),
)
_FREE_IN_REQUESTS = {
    *("temperature", "top_k", "top_p", "seed", "max_tokens", "ignore_eos"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens"),
}
# These only rule tokens out, so the candidates that a server returns account for them.
_MASKS_IN_REQUESTS = {"min_p", "min_tokens", "structured_outputs", "allowed_token_ids", "bad_words"}
_MIXED_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _refusal(setting: str, cure: str) -> RouteError:
    return RouteError(f"The trainer cannot match its server with {setting}. {cure}")


def check_arguments(args: Any) -> None:
    """Before anything is loaded."""
    from trl import GRPOConfig

    if args is None or not args.use_vllm:
        raise _refusal("use_vllm=False", "Set use_vllm=True in GRPOConfig.")
    inherited = {field.name for field in dataclasses.fields(GRPOConfig.__mro__[1])}
    for field in dataclasses.fields(GRPOConfig):
        is_free = field.name in _FREE_FIELDS or field.name.startswith(_FREE_PREFIXES)
        value = getattr(args, field.name)
        if not (is_free or field.name in inherited or value == field.default):
            raise _refusal(f"{field.name}={value!r}", f"Leave it at {field.default!r}.")
    for name in ("deepspeed_plugin", "torch_compile", "use_liger_kernel", "neftune_noise_alpha"):
        if getattr(args, name, None):
            raise _refusal(name.removesuffix("_plugin"), "Turn it off.")


def check_dataset(dataset: Any) -> None:
    """A stream's images are refused with their batch."""
    from datasets import Dataset  # type: ignore[import-untyped]

    if not isinstance(dataset, Dataset):
        return
    for column in ("image", "images"):
        if column in dataset.column_names and any(dataset[column]):
            raise towers.image_refusal(f"the dataset's column {column!r}")


def check_parallelism(accelerator: Any) -> None:
    if getattr(accelerator.state, "fsdp_plugin", None) and not accelerator.is_fsdp2:
        raise _refusal("FSDP1", "Set fsdp_version to 2.")
    if accelerator.parallelism_config and accelerator.parallelism_config.tp_size > 1:
        raise _refusal("a tensor-parallel trainer", "Shard it with FSDP2.")


def server_dtype(model: torch.nn.Module, accelerator: Any) -> torch.dtype:
    """The type that the trainer computes in."""
    if accelerator.mixed_precision in _MIXED_PRECISIONS:
        return _MIXED_PRECISIONS[accelerator.mixed_precision]
    # An FP32 head or adapter may sit among 16-bit weights.
    found = {parameter.dtype for parameter in model.parameters()} - {torch.float32}
    if len(found) != 1 or accelerator.mixed_precision != "no":
        raise _refusal("a model that does not compute in 16 bits", "Set bf16=True.")
    return found.pop()


def sampling(generation: Any) -> dict[str, Any]:
    """What the requests of TRL's VLLMGeneration ask for, as keywords of `token_scores`."""
    requested = {name: getattr(generation, name) for name in ("temperature", "top_k", "top_p")}
    requested |= {"min_p": generation.min_p}
    requested |= {"structured_outputs": generation.structured_outputs_regex}
    requested |= generation.generation_kwargs
    for name, value in requested.items():
        if name in _FREE_IN_REQUESTS or (name in _MASKS_IN_REQUESTS and not value):
            continue
        if name not in _MASKS_IN_REQUESTS:
            raise _refusal(f"{name} in generation_kwargs", "Leave it out.")
        if not generation.return_sampling_mask:
            raise _refusal(
                f"{name}, unless the server returns each token's candidates",
                "Set top_k and vllm_importance_sampling_correction, and start a separate server "
                "with --return-sampling-mask --enable-scale-out.",
            )
    if not requested["temperature"] > 0:
        raise _refusal("greedy sampling", "Set a temperature above 0.")
    return {name: requested[name] for name in ("temperature", "top_k", "top_p")}


def check_server(config: Mapping[str, Any], dtype: torch.dtype) -> None:
    """`config` is vLLM's, from a server that the user has started."""
    model = config["model_config"]
    if model["logprobs_mode"] != "processed_logprobs":
        cure = "Start the server with --logprobs-mode processed_logprobs."
        raise _refusal(f"--logprobs-mode {model['logprobs_mode']}", cure)
    theirs, ours = (str(each).removeprefix("torch.") for each in (model["dtype"], dtype))
    if theirs != ours:
        raise _refusal(f"--dtype {theirs}", f"Start the server with --dtype {ours}.")
    if config["lora_config"]:
        raise _refusal("--enable-lora", "Leave it out: the server gets merged weights.")
