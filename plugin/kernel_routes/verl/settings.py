"""The settings of verl under which its trainer and its rollout server compute the same bits."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernel_routes import envs
from kernel_routes.errors import RouteError
from kernel_routes.models.common import matching
from kernel_routes.selection import ENGINES

_log = logging.getLogger("verl.kernel_routes")
_ROLES = "actor_rollout_ref"
_OFF = (False,)
# The values that each setting may have. The server checks its own flags, and the model itself is
# checked before each pass.
_ALLOWED_IN_RUN: dict[str, tuple[Any, ...]] = {
    "trainer.v1.trainer_mode": ("sync",),  # The others train on samples of older weights.
    "distillation.enabled": _OFF,
}
_ALLOWED_IN_ROLES: dict[str, tuple[Any, ...]] = {
    "actor.strategy": ("fsdp", "fsdp2"),
    "ref.strategy": ("fsdp", "fsdp2"),
    "actor.calculate_sum_pi_squared": _OFF,
    "actor.use_prefix_grouper": _OFF,
    "actor.ulysses_sequence_parallel_size": (1,),
    "rollout.name": ENGINES,
    "rollout.dtype": ("bfloat16", "float16"),
    "rollout.do_sample": (True,),
    "rollout.quantization": (),
    "rollout.pipeline_model_parallel_size": (1,),
    "rollout.disaggregation.enabled": _OFF,
}
_ALLOWED_IN_ENGINE: dict[str, tuple[Any, ...]] = {
    "ulysses_sequence_parallel_size": (1,),
    "qat.enable": _OFF,
}
_ALLOWED_IN_MODEL: dict[str, tuple[Any, ...]] = {
    "use_liger": _OFF,
    "use_fused_kernels": _OFF,
    "enable_activation_offload": _OFF,
    "tiled_mlp.enabled": _OFF,
    "mtp.enable": _OFF,
}
# verl applies `override_config` to the trainer alone.
_HARMLESS_OVERRIDES = {
    *("attn_implementation", "attention_dropout", "use_cache", "router_aux_loss_coef"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}


def refusal(setting: str, cure: str) -> RouteError:
    return RouteError(f"on-policy cannot match verl's rollouts with {setting}. {cure}")


def _read(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = None if config is None else config.get(key)
    return config


def _check(config: Any, allowed: Mapping[str, tuple[Any, ...]], prefix: str) -> None:
    for path, values in allowed.items():
        value = _read(config, path)
        if value is not None and value not in values:
            choices = " or ".join(map(str, values or ["null"]))
            raise refusal(f"{prefix}{path}={value}", f"Set it to {choices}.")


def _server_overrides(rollout: Any) -> Mapping[str, Any]:
    """What the server lays over the model's config."""
    key = "vllm.hf_overrides" if rollout.name == "vllm" else "sglang.json_model_override_args"
    overrides = _read(rollout, f"engine_kwargs.{key}") or {}
    found: Mapping[str, Any] = json.loads(overrides) if isinstance(overrides, str) else overrides
    return found


def check_engine(model: Any, engine: Any) -> None:
    _check(model, _ALLOWED_IN_MODEL, f"{_ROLES}.model.")
    _check(engine, _ALLOWED_IN_ENGINE, "fsdp_config.")


def check_roles(roles: Any) -> None:
    _check(roles, _ALLOWED_IN_ROLES, f"{_ROLES}.")
    check_engine(roles.model, roles.actor.get("fsdp_config"))
    if not roles.rollout.temperature > 0:
        raise refusal(f"{_ROLES}.rollout.temperature=0", "Set it above 0.")
    servers = _server_overrides(roles.rollout)
    for key, value in roles.model.override_config.items():
        if key not in _HARMLESS_OVERRIDES and servers.get(key) != value:
            cure = "The server does not get it: set it in rollout.engine_kwargs too."
            raise refusal(f"{_ROLES}.model.override_config.{key}", cure)


def _has_tower(model: Any) -> bool:
    from verl.utils.fs import copy_to_local

    from transformers import AutoConfig

    folder = copy_to_local(model.hf_config_path or model.path)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    return matching.is_wrapper(config)


def check_run(config: Any, *, has_critic: bool) -> None:
    _check(config, _ALLOWED_IN_RUN, "")
    check_roles(config[_ROLES])
    if has_critic and _has_tower(config[_ROLES].model) and _has_tower(config.critic.model):
        cure = "For it, verl replaces the forwards of the actor's classes. Use GRPO or the like."
        raise refusal(f"critic.model.path={config.critic.model.path}", cure)


def set_up_server(config: Any) -> None:
    """Changes what only says how the server reports and is updated, and not what is learnt."""
    from omegaconf import OmegaConf

    roles = config[_ROLES]
    needed: dict[str, Any] = {"rollout.calculate_log_probs": True}
    if roles.model.lora_rank > 0:
        needed["model.lora.merge"] = True
    if _has_tower(roles.model):
        needed[f"rollout.engine_kwargs.{roles.rollout.name}.language_model_only"] = True
    if roles.rollout.name == "vllm":
        needed["rollout.logprobs_mode"] = "processed_logprobs"
    else:
        sglang = "rollout.engine_kwargs.sglang"
        if _read(roles, f"{sglang}.attention_backend") is None:
            # With verl's default, FlashInfer, the invariant mode turns the prefix cache off.
            needed[f"{sglang}.attention_backend"] = "triton"
        if _read(roles, f"{sglang}.page_size") is None:
            # The plugin's attention does not replace Triton's on pages of one token.
            needed[f"{sglang}.page_size"] = 16
        # verl has SGLang resolve its arguments before it loads the plugin, which would set this.
        needed[f"{sglang}.enable_deterministic_inference"] = True
    for path, value in needed.items():
        if _read(roles, path) != value:
            _log.warning("on-policy sets %s.%s=%s.", _ROLES, path, value)
            OmegaConf.update(roles, path, value, force_add=True)
    if roles.rollout.name == "vllm" and config.trainer.device == "cuda":
        envs.default_to_vllm_invariant_mode()  # Or verl would tell its workers that it is off.
    for name, text in envs.given().items():  # A cluster that is running has its own environment.
        path = f"ray_kwargs.ray_init.runtime_env.env_vars.{name}"
        OmegaConf.update(config, path, text, force_add=True)


@dataclass(frozen=True)
class Rollouts:
    """The defaults are for an engine that is used by itself, beside a plain server."""

    engine: str = "vllm"
    dtype: str | None = None
    top_k: int = 0
    top_p: float = 1.0
    fp32_head: bool | None = None
    masks_ids: bool = False  # Those that the tokenizer lacks, and the placeholders of images.

    @classmethod
    def of(cls, rollout: Any) -> "Rollouts":
        is_vllm = rollout.name == "vllm"
        if not is_vllm:
            fp32_head = _read(rollout, "engine_kwargs.sglang.enable_fp32_lm_head") or None
        elif head_dtype := _server_overrides(rollout).get("head_dtype"):
            fp32_head = head_dtype in ("float32", "float")
        else:
            fp32_head = None
        return cls(rollout.name, rollout.dtype, rollout.top_k, rollout.top_p, fp32_head, is_vllm)


rollouts = Rollouts()  # Of this process's worker.
