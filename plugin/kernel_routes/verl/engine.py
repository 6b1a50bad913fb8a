"""verl's FSDP engine on a patched model."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from verl.utils import device as devices
from verl.utils import tensordict_utils
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.fsdp.utils import unfuse_moe_params
from verl.workers.rollout.utils import get_vision_placeholder_token_ids
from verl.workers.utils.padding import no_padding_2_padding

from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.transformers import (
    comparison,
    patch,
    server_weights,
    token_logprobs,
    token_scores,
)
from kernel_routes.verl import media, settings

_log = logging.getLogger("verl.kernel_routes")
_NEED_ALL_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk")


def _option(batch: Any, name: str) -> Any:
    return tensordict_utils.get_non_tensor_data(batch, name, None)


def _temperature(batch: Any) -> float:
    values = torch.as_tensor(batch["temperature"]).unique()
    if len(values) > 1:
        raise settings.refusal("a temperature for each sample", "Give a batch only one.")
    return float(values)


def _padded(values: Tensor) -> Tensor:
    return torch.nested.to_padded_tensor(values, 0) if values.is_nested else values


def _positions(ids: Tensor) -> Tensor:
    """Of each token in its sequence. With a processor, verl's own have M-RoPE's four rows."""
    offsets = ids.offsets()  # type: ignore[attr-defined]
    starts: Tensor = offsets[:-1].repeat_interleave(offsets.diff())
    return torch.arange(len(starts), device=starts.device) - starts


def _note_buffers(
    _: Callable[..., Any],
    model: nn.Module,
    *_settings: Any,
    buffers: dict[str, Tensor],
    **_named: Any,
) -> None:
    """In place of verl's own forwards for packed batches, just before verl casts the model."""
    buffers.update(model.named_buffers())


_OWN_FORWARDS = Hook(
    "verl.workers.engine.fsdp.transformer_impl:apply_monkey_patch", _note_buffers, ("model",)
)


def _compare_with_server(logprobs: Tensor, batch: Any) -> None:
    is_sampled = _padded(batch["response_mask"]).bool()
    ours = no_padding_2_padding(logprobs, batch)[:, : is_sampled.shape[1]]
    comparison.require_equal_bits(ours[is_sampled], _padded(batch["rollout_log_probs"])[is_sampled])


class OnPolicyEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """For the actor and the reference model. It packs padded batches too."""

    def __init__(
        self, model_config: Any, engine_config: Any, optimizer_config: Any, checkpoint_config: Any
    ) -> None:
        settings.check_engine(model_config, engine_config)
        if engine_config.strategy == "fsdp":
            _log.warning("on-policy shards with FSDP2, in place of strategy=fsdp.")
            engine_config = dataclasses.replace(engine_config, strategy="fsdp2")
        super().__init__(model_config, engine_config, optimizer_config, checkpoint_config)
        self._rollouts = settings.rollouts
        self._unchecked_batches = 0 if engine_config.forward_only else comparison.CHECKED_BATCHES
        self._has_servers_weights = True
        self._is_comparing = False

    def _build_module(self) -> Any:
        buffers: dict[str, Tensor] = {}
        note = functools.partial(_note_buffers, buffers=buffers)
        with hooks.installed(Hook(_OWN_FORWARDS.target, note)):
            module = super()._build_module()
        for path, buffer in buffers.items():  # A server keeps a router's bias in FP32.
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, buffer)
        return module

    def _build_fsdp_module(self, module: nn.Module) -> Any:
        patch(module, self._rollouts.engine, fp32_head=self._rollouts.fp32_head)
        sharded = super()._build_fsdp_module(module)
        ours = str(self._autocast_dtype).removeprefix("torch.")
        if self._rollouts.dtype not in (None, ours):
            cure = f"The trainer computes in {ours}: set mixed_precision.param_dtype to match."
            raise settings.refusal(f"rollout.dtype={self._rollouts.dtype}", cure)
        return sharded

    def _scores(self, batch: Any) -> dict[str, Tensor]:
        """Jagged, as verl's are. Each token's place holds the score of the next."""
        for name in _NEED_ALL_LOGITS:
            if _option(batch, name):
                raise settings.refusal(name, "Turn it off.")
        media.check_batch(batch)
        ids = batch["input_ids"]
        keywords: dict[str, Any] = {
            "temperature": _temperature(batch),
            "position_ids": _positions(ids)[None],
            "top_k": self._rollouts.top_k,
            "top_p": self._rollouts.top_p,
        }
        if self._rollouts.masks_ids:
            keywords["vocab_size"] = len(self.model_config.tokenizer)
            keywords["masked_ids"] = get_vision_placeholder_token_ids(self.model_config.processor)
        if _option(batch, "calculate_entropy"):
            scores = token_scores(self.module, ids.values()[None], **keywords)
            found = {"log_probs": scores.logprobs, "entropy": scores.entropy}
        else:
            found = {"log_probs": token_logprobs(self.module, ids.values()[None], **keywords)}
        return {
            name: torch.nested.nested_tensor_from_jagged(
                nn.functional.pad(row[0], (0, 1)), ids.offsets()
            )
            for name, row in found.items()
        }

    def forward_step(
        self, micro_batch: Any, loss_function: Callable[..., Any] | None, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        batch = micro_batch.to(devices.get_device_id())
        device = devices.get_device_name()
        with torch.autocast(device, self._autocast_dtype):
            scores = self._scores(batch)
            if self._is_comparing:
                _compare_with_server(scores["log_probs"].detach(), batch)
            loss, metrics = torch.ones((), device=device), {}
            if loss_function is not None:
                group = self.get_data_parallel_group()
                loss, metrics = loss_function(model_output=scores, data=batch, dp_group=group)
        detached = {name: values.detach() for name, values in scores.items()}
        return loss, {"model_output": detached, "loss": loss.item(), "metrics": metrics}

    def forward_backward_batch(
        self, data: Any, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> Any:
        is_due = self._unchecked_batches > 0 and self._has_servers_weights
        self._is_comparing = is_due and "rollout_log_probs" in data
        outputs = super().forward_backward_batch(data, loss_function, forward_only)
        if self._is_comparing:
            _log.warning("on-policy: this batch's log-probabilities have the server's bits.")
            self._unchecked_batches -= 1
        if self._is_comparing or not forward_only:  # Wait for the next update of the server.
            self._has_servers_weights = False
        return outputs

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        had_servers_weights = self._has_servers_weights
        self._has_servers_weights = False
        with super().disable_adapter():
            yield
        self._has_servers_weights = had_servers_weights

    def get_per_tensor_param(
        self, layered_summon: bool = False, base_sync_done: bool = False, **kwargs: Any
    ) -> Any:
        self._has_servers_weights = True
        if not self._is_lora:
            return super().get_per_tensor_param(layered_summon, base_sync_done, **kwargs)
        # verl's own merge writes to the base weights, and rounds otherwise than the forward.
        merged = server_weights(self.module, self._autocast_dtype)
        return unfuse_moe_params(merged), None


_OVERRIDES = tuple(
    hooks.of_override(f"verl.workers.engine:FSDPEngineWithLMHead.{method.__name__}", method)
    for method in (
        OnPolicyEngine.__init__,
        OnPolicyEngine._build_module,
        OnPolicyEngine._build_fsdp_module,
        OnPolicyEngine.forward_step,
        OnPolicyEngine.forward_backward_batch,
        OnPolicyEngine.disable_adapter,
        OnPolicyEngine.get_per_tensor_param,
    )
)
HOOKS = (_OWN_FORWARDS, *_OVERRIDES)


def register() -> None:
    """An engine that is registered for a vendor outranks verl's own."""
    for hook in HOOKS:
        hooks.resolve(hook)
    place = {"device": devices.get_device_name(), "vendor": devices.get_vendor()}
    EngineRegistry.register("language_model", ["fsdp", "fsdp2"], **place)(OnPolicyEngine)
