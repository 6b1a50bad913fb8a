"""TRL's GRPOTrainer on a patched model and an on-policy server."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import trl
from torch import Tensor, nn

from kernel_routes import envs
from kernel_routes.engines import hooks
from kernel_routes.engines import vllm as vllm_plugin
from kernel_routes.engines.hooks import Hook
from kernel_routes.transformers import (
    comparison,
    patch,
    server_weights,
    token_scores,
    towers,
)
from kernel_routes.transformers.patching import has_fp32_head, require_patched
from kernel_routes.trl import settings

Original = Callable[..., Any]
_TRAINER = "trl.trainer.grpo_trainer"
_GENERATION = "trl.generation.vllm_generation"


def _patch_model(
    _: Original, model: Any, *_settings: Any, fp32_head: bool = False, **_named: Any
) -> None:
    """In place of TRL's own head, which it gives the policy and the reference model."""
    if fp32_head:
        model.lm_head.float()  # As in TRL, the head gets an FP32 master weight.
    patch(model, "vllm", fp32_head=fp32_head or None)


def _colocated_engine(original: Original, *args: Any, **kwargs: Any) -> Any:
    envs.add_route("on-policy")
    vllm_plugin.register()  # vLLM loads its plugins once, and may have done so already.
    return original(*args, **kwargs)


def _start_server(original: Original, generation: Any) -> None:
    settings.check_parallelism(generation.accelerator)
    model: Any = require_patched(generation.model)
    dtype = settings.server_dtype(model, generation.accelerator)
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    engine = functools.partial(
        _colocated_engine,
        dtype=dtype,
        hf_overrides={"head_dtype": "float32" if has_fp32_head(model) else "model"},
        enable_expert_parallel=has_experts and generation.tensor_parallel_size > 1,
        language_model_only=True,  # The checkpoint may have a tower, even if this model has none.
    )
    with hooks.installed(Hook(_ENGINE.target, engine)):
        original(generation)
    if generation.mode == "server" and generation.accelerator.is_main_process:
        settings.check_server(generation.vllm_client.get_server_info(), dtype)
    if generation.model is not model:  # PEFT's own merge rounds otherwise than the forward.
        generation._iter_model_params = functools.partial(server_weights, generation.model, dtype)


_ENGINE = Hook(f"{_GENERATION}:LLM", _colocated_engine, ("model",))
_HEAD = Hook(f"{_TRAINER}:add_fused_lm_head", _patch_model, ("model",))
_SERVER = Hook(f"{_GENERATION}:VLLMGeneration._init_vllm", _start_server)


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes what TRL's takes, and scores each sample with the bits that its server reported.

    A setting that would break this raises RouteError before the first step.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        *others: Any,
        **keywords: Any,
    ) -> None:
        for hook in HOOKS:
            hooks.resolve(hook)
        settings.check_arguments(args)
        settings.check_dataset(train_dataset)
        fp32_head = args.cast_lm_head_to_fp32
        head = Hook(_HEAD.target, functools.partial(_patch_model, fp32_head=fp32_head))
        args.cast_lm_head_to_fp32 = False  # Or TRL would give the head a forward of its own.
        try:
            with hooks.installed(head, _SERVER):
                super().__init__(model, reward_funcs, args, train_dataset, *others, **keywords)
        finally:
            args.cast_lm_head_to_fp32 = fp32_head
        self._server_dtype = settings.server_dtype(self.model, self.accelerator)
        if "logit_bias" not in (args.generation_kwargs or {}):
            # TRL's own, against the image's placeholder. With no images, that is a plain token.
            self.vllm_generation.generation_kwargs.pop("logit_bias", None)
        self._sampling = settings.sampling(self.vllm_generation)
        self._unchecked_batches = comparison.CHECKED_BATCHES

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: object = None,
        sampling_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if images is not None:
            raise towers.image_refusal("this batch")
        batch_size = batch_size or len(input_ids)
        parts = []
        for start in range(0, len(input_ids), batch_size):
            rows = slice(start, start + batch_size)
            with torch.autocast(self.accelerator.device.type, self._server_dtype):
                scores = token_scores(
                    model,
                    input_ids[rows],
                    attention_mask[rows],
                    **self._sampling,
                    candidates=None if sampling_mask is None else sampling_mask[rows],
                    last=logits_to_keep,
                )
            parts.append(scores)
        logprobs = torch.cat([part.logprobs for part in parts])
        entropy = torch.cat([part.entropy for part in parts]) if compute_entropy else None
        if not compute_aux_loss:
            return logprobs, entropy, None
        losses = [part.router_loss for part in parts if part.router_loss is not None]
        return logprobs, entropy, torch.stack(losses).mean() if losses else logprobs.new_zeros(())

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        if images is not None:  # From a prompt, an environment or a tool.
            raise towers.image_refusal("this batch")
        return super()._generate_single_turn(prompt_ids, images, num_generations)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        if self._unchecked_batches:
            self._compare_with_server(batch)
        return batch

    @torch.no_grad()
    def _compare_with_server(self, batch: dict[str, Tensor]) -> None:
        is_training = self.model.training
        args = self.args
        logprobs, _, _ = self._get_per_token_logps_and_entropies(
            self.model,
            torch.cat((batch["prompt_ids"], batch["completion_ids"]), dim=1),
            torch.cat((batch["prompt_mask"], batch["completion_mask"]), dim=1),
            batch["completion_ids"].shape[1],
            args.per_device_train_batch_size if is_training else args.per_device_eval_batch_size,
            sampling_mask=batch.get("sampling_mask"),
        )
        is_sampled = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        servers = batch["sampling_per_token_logps"]
        comparison.require_equal_bits(logprobs[is_sampled], servers[is_sampled])
        # This count is that of all ranks, so they stop together. Masking can leave it at 0.
        if is_training and batch["num_items_in_batch"]:
            self._unchecked_batches -= 1


HOOKS = (
    _HEAD,
    _SERVER,
    _ENGINE,
    hooks.of_override(f"{_GENERATION}:VLLMGeneration._iter_model_params", lambda self: None),
    *(
        hooks.of_override(f"{_TRAINER}:GRPOTrainer.{method.__name__}", method)
        for method in (
            GRPOTrainer._get_per_token_logps_and_entropies,
            GRPOTrainer._generate_single_turn,
            GRPOTrainer._generate_and_score_completions,
        )
    ),
)
