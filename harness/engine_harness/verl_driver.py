"""verl's training engine by itself, found and configured as its workers do it."""

from typing import Any

import torch
import verl
from datasets import Dataset
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from safetensors.torch import save_file
from verl.trainer.ppo.utils import need_critic
from verl.utils import config as configs
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import response_from_nested

from engine_harness import inspection
from kernel_routes.errors import RouteError

Samples = list[tuple[list[int], list[tuple[int, float]]]]  # Prompts, and what a server drew.


def _jagged(rows: Any) -> torch.Tensor:
    return torch.nested.as_nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


def _batch(samples: Samples, **options: Any) -> Any:
    prompts = [prompt for prompt, _ in samples]
    responses = [[token for token, _ in steps] for _, steps in samples]
    rows = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    mask = _jagged([1] * len(response) for response in responses)
    tensors = {
        "input_ids": _jagged(rows),
        "position_ids": _jagged(range(len(row)) for row in rows),
        "prompts": _jagged(prompts),
        "responses": _jagged(responses),
        "response_mask": mask,
        "loss_mask": mask,
        "rollout_log_probs": _jagged([value for _, value in steps] for _, steps in samples),
    }
    usual = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2, "calculate_entropy": True}
    return tensordict_utils.get_tensordict(tensors, usual | options)


def _loss(model_output: Any, **_: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    return model_output["log_probs"].values().mean() - model_output["entropy"].values().mean(), {}


class Driver:
    def __init__(self, model: str, _: dict[str, Any]) -> None:
        self._usual = [
            f"actor_rollout_ref.model.path={model}",
            "+actor_rollout_ref.model.override_config.attn_implementation=eager",
            "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
            "actor_rollout_ref.actor.optim.lr=1e-3",
            "actor_rollout_ref.actor.fsdp_config.use_torch_compile=false",
            "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2",
            "actor_rollout_ref.rollout.name=vllm",
            "algorithm.adv_estimator=grpo",
        ]
        self._engines: dict[str, Any] = {}

    def _config(self, overrides: list[str], *, is_whole: bool = False) -> Any:
        with initialize_config_module(f"{verl.__name__}.trainer.config", version_base=None):
            config = compose("ppo_trainer", overrides if is_whole else [*self._usual, *overrides])
        configs.validate_config(config, use_reference_policy=False, use_critic=need_critic(config))
        return config

    def changes(self, *overrides: str, is_whole: bool = True) -> dict[str, Any]:
        """What Ray's workers and the server get from a command line."""
        config = self._config(list(overrides), is_whole=is_whole)
        roles = OmegaConf.to_container(config.actor_rollout_ref)
        return {"variables": dict(config.ray_kwargs.ray_init.runtime_env.env_vars), **roles}

    def audit(self, changes: dict[str, str]) -> Any:
        return inspection.audit_frameworks(changes)

    def refusal(self, *overrides: str) -> str:
        try:
            self._config(list(overrides))
        except RouteError as error:
            return str(error)
        return ""

    def read(self, rows: list[dict[str, Any]]) -> None:
        """As verl reads its training data."""
        Dataset.from_list(rows).to_parquet("rows.parquet")
        RLHFDataset(
            "rows.parquet",
            None,
            OmegaConf.create({"cache_dir": ".", "filter_overlong_prompts": False}),
        )

    def build(self, name: str, *overrides: str, role: str = "actor", stock: bool = False) -> str:
        """Returns the engine's class."""
        roles = self._config(list(overrides)).actor_rollout_ref
        ActorRolloutRefWorker(roles, role)
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(
                store=torch.distributed.HashStore(), rank=0, world_size=1
            )
        model = configs.omega_conf_to_dataclass(roles.model)
        actor = configs.omega_conf_to_dataclass(roles.actor)
        engine = configs.omega_conf_to_dataclass(roles[role].fsdp_config)
        engine = actor.engine if role == "actor" else engine
        kind = EngineRegistry.get_engine_cls("language_model", engine.strategy)
        kind = FSDPEngineWithLMHead if stock else kind
        self._engines[name] = kind(model, engine, actor.optim, actor.checkpoint)
        self._engines[name].initialize()
        return f"{kind.__module__}.{kind.__name__}"

    def score(self, name: str, samples: Samples, **options: Any) -> dict[str, list[float]]:
        """Those of the sampled tokens, by verl's own slicing."""
        engine, batch = self._engines[name], _batch(samples, **options)
        with engine.eval_mode():
            found = engine.infer_batch(batch)["model_output"]
        mask = batch["response_mask"]
        return {
            key: response_from_nested(values, mask).values().tolist()
            for key, values in found.items()
        }

    def score_at(self, name: str, samples: Samples, temperature: float) -> None:
        self.score(name, samples, temperature=temperature)

    def score_image(self, name: str, samples: Samples) -> None:
        image = {"pixel_values": torch.zeros(4, 1536)}
        batch = _batch(samples, temperature=1.0)
        tensordict_utils.assign_non_tensor(batch, multi_modal_inputs=[image] * len(samples))
        self._engines[name].infer_batch(batch)

    def step(self, name: str, samples: Samples, folder: str, **options: Any) -> None:
        """Trains, and writes what verl would send to the server."""
        engine = self._engines[name]
        with engine.train_mode():
            engine.train_batch(_batch(samples, **options), _loss)
        weights, adapter = engine.get_per_tensor_param()
        assert adapter is None
        tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in weights}
        save_file(tensors, f"{folder}/model.safetensors")
