"""Real GRPO runs in TRL, for the tests. A process holds at most one colocated vLLM."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate import DistributedType, PartialState
from accelerate.utils import set_seed
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from safetensors.torch import save_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from trl.generation import vllm_client, vllm_generation

import kernel_routes.trl
from engine_harness import inspection
from engine_harness.vllm_driver import known_arguments
from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.errors import RouteError
from transformers import AutoModelForCausalLM

_PROMPTS = ["w5 w6 w7", "w9", "w3 w1 w4 w1 w5", "w2 w7"]
_USUAL = {
    "use_vllm": True,
    "num_generations": 2,
    "per_device_train_batch_size": 4,
    "max_completion_length": 6,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "vllm_importance_sampling_mode": "token_mask",  # TRL then logs each token's ratio.
    "vllm_server_host": "127.0.0.1",
}


def mean_id(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) / len(ids) / 1000 for ids in completion_ids]


def use_small_engine(arguments: dict[str, Any]) -> None:
    """TRL has no setting for most of vLLM's arguments. Later trainers share the first's engine."""
    started: list[Any] = []

    def start(original: Any, **given: Any) -> Any:
        if started:
            set_seed(given["seed"])  # As a start does. The ranks of a server must draw alike.
        else:
            started.append(original(**given | known_arguments(arguments)))
        return started[0]

    hooks.install(Hook("trl.generation.vllm_generation:LLM", start))


def _shard_on_the_cpu_too(original: Any, state: Any, *args: Any, **settings: Any) -> None:
    """Accelerate drops its FSDP plugin there, though torch's FSDP2 runs."""
    original(state, *args, **settings)
    plugin = settings.get("fsdp_plugin")
    if plugin and state.distributed_type == DistributedType.MULTI_CPU:
        plugin.set_mixed_precision(state.mixed_precision)
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = plugin


class _FileTransfer:
    """Stands in for NCCL, which needs a GPU for the trainer and another for the server."""

    def __init__(self, generation: Any) -> None:
        self._generation = generation

    def _call(self, method: str, *args: Any) -> None:
        client = self._generation.vllm_client
        client._post(f"{client.base_url}/collective_rpc", json={"method": method, "args": args})

    def send_weights(self) -> None:
        named: Iterator[tuple[str, torch.Tensor]] = self._generation._iter_named_params()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.safetensors")
            save_file({name: tensor.contiguous().clone() for name, tensor in named}, file)
            self._call("load_weights_by_model", str(file))


def _whole_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().to("cpu", copy=True)
        for name, p in model.named_parameters()
    }


def _dataset(kind: str) -> Any:
    if kind == "plain":
        return Dataset.from_dict({"prompt": _PROMPTS * 4})
    columns: dict[str, Any] = {"prompt": [[{"role": "user", "content": p}] for p in _PROMPTS] * 4}
    if "images" in kind:
        columns["image"] = [Image.new("RGB", (64, 64))] * len(columns["prompt"])
    rows = Dataset.from_dict(columns)
    return rows.to_iterable_dataset() if "stream" in kind else rows


class Driver:
    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        self._model = model
        use_small_engine(arguments)
        hooks.install(Hook("accelerate.state:AcceleratorState.__init__", _shard_on_the_cpu_too))
        vllm_client.VLLMClient._check_weight_transfer = lambda _, device: device
        vllm_generation.VLLMGeneration._init_weight_transfer_engine = lambda it: _FileTransfer(it)

    def _trainer(
        self,
        *,
        stock: bool = False,
        lora: Any = None,
        data: str = "plain",
        is_loaded: bool = False,
        **settings: Any,
    ) -> Any:
        on_cpu = not torch.cuda.is_available()
        return (trl.GRPOTrainer if stock else kernel_routes.trl.GRPOTrainer)(
            AutoModelForCausalLM.from_pretrained(self._model) if is_loaded else self._model,
            mean_id,
            trl.GRPOConfig("out", use_cpu=on_cpu, **_USUAL | settings),
            _dataset(data),
            peft_config=lora and LoraConfig(**lora),
        )

    def train(self, **settings: Any) -> dict[str, Any]:
        """TRL's own log of each step, and the names of the parameters that have changed."""
        trainer = self._trainer(**settings)
        before = _whole_parameters(trainer.model)
        trainer.train()
        after = _whole_parameters(trainer.model)
        return {
            "steps": [entry for entry in trainer.state.log_history if "loss" in entry],
            "changed": [name for name in after if not torch.equal(after[name], before[name])],
            "classes": [type(each).__name__ for each in (trainer.model, trainer.processing_class)],
            "is_sharded": isinstance(trainer.model, FSDPModule),
        }

    def run_script(self, source: str) -> None:
        exec(source, {})

    def audit(self, changes: dict[str, str]) -> Any:
        return inspection.audit_frameworks(changes)

    def refusal(self, **settings: Any) -> tuple[str, int | None]:
        """The error, and the steps taken before it, or None if it came from the constructor."""
        trainer = None
        try:
            trainer = self._trainer(**settings)
            trainer.train()
        except RouteError as error:
            return str(error), trainer and trainer.state.global_step
        raise AssertionError(f"Nothing was refused of {settings}.")
