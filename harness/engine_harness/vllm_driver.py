"""What tests and benchmarks do to a vLLM engine. sglang_driver.py has the same methods."""

import uuid
from typing import Any

from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.config import KernelConfig
from vllm.lora.request import LoRARequest
from vllm.v1.metrics.reader import Counter


def known_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Less the kernel settings that an older release lacks."""
    kernels = arguments.get("kernel_config", {}).items()
    return arguments | {"kernel_config": {k: v for k, v in kernels if hasattr(KernelConfig, k)}}


def _likeliest(output: Any) -> list[dict[int, float]]:
    return [
        {chosen: step[chosen].logprob} | {t: p.logprob for t, p in step.items()}
        for chosen, step in zip(output.token_ids, output.logprobs or (), strict=True)
    ]


class Driver:
    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        self._llm = LLM(
            model,
            worker_extension_cls="engine_harness.vllm_worker.Extension",
            **{"enable_prefix_caching": False} | known_arguments(arguments),
        )

    def _run(self, prompts: list[Any], tokens: int, lora: str | None = None, **extra: Any) -> Any:
        return self._llm.generate(
            [p if isinstance(p, str) else {"prompt_token_ids": p} for p in prompts],
            SamplingParams(max_tokens=tokens, ignore_eos=True, **{"temperature": 0} | extra),
            lora_request=LoRARequest("adapter", 1, lora) if lora else None,
            use_tqdm=False,
        )

    def complete(self, prompt: str, tokens: int) -> str:
        return self._run([prompt], tokens)[0].outputs[0].text

    def log_probabilities(
        self, prompts: list[list[int]], tokens: int, lora: str | None = None
    ) -> list[list[dict[int, float]]]:
        """For each prompt and greedy step, the five likeliest tokens, the chosen one first."""
        outputs = [result.outputs[0] for result in self._run(prompts, tokens, lora, logprobs=5)]
        if failed := [o for o in outputs if o.finish_reason == "error" and not o.token_ids]:
            raise RuntimeError(failed[0].stop_reason)
        return [_likeliest(output) for output in outputs]

    def attempt(self, prompts: list[list[int]], tokens: int) -> list[tuple[str | None, Any]]:
        """For each prompt, its error if it failed, and the log-probabilities that it got."""
        outputs = [result.outputs[0] for result in self._run(prompts, tokens, logprobs=5)]
        return [(output.stop_reason, _likeliest(output)) for output in outputs]

    def sample(
        self, prompts: list[list[int]], tokens: int, temperature: float = 1.0, **sampling: Any
    ) -> list[list[tuple[int, float]]]:
        """For each prompt, the sampled tokens and their log-probabilities."""
        results = self._run(prompts, tokens, temperature=temperature, logprobs=0, **sampling)
        outputs = [result.outputs[0] for result in results]
        return [
            [
                (t, step[t].logprob)
                for t, step in zip(output.token_ids, output.logprobs, strict=True)
            ]
            for output in outputs
        ]

    def score(self, ids: list[int]) -> list[float]:
        """The log-probabilities of a prompt's own tokens, from its second."""
        (result,) = self._run([ids], 1, prompt_logprobs=0)
        return [
            step[t].logprob for t, step in zip(ids[1:], result.prompt_logprobs[1:], strict=True)
        ]

    def chat_defaults(self) -> dict[str, Any]:
        """What a chat request gets for the sampling settings that it leaves out."""
        return self._llm.model_config.get_diff_sampling_param()

    def cached_tokens(self, prompt: list[int]) -> int:
        """How many of the prompt's tokens a request finds in the prefix cache."""
        return self._run([prompt], 1)[0].num_cached_tokens

    def sample_across_update(
        self, prompt: list[int], tokens: int, folder: str
    ) -> list[tuple[int, float]]:
        """As `sample`, with new weights after the first tokens."""
        engine = self._llm.llm_engine
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=0)
        engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, sampling)
        results = []
        while not results:
            results = engine.step()
        self.push(folder, "tensors")
        while engine.has_unfinished_requests():
            results += engine.step()
        (output,) = results[-1].outputs
        steps = zip(output.token_ids, output.logprobs, strict=True)
        return [(token, step[token].logprob) for token, step in steps]

    def counters(self) -> dict[str, int]:
        """vLLM's own, which need `disable_log_stats=False`."""
        metrics = self._llm.get_metrics()
        return {metric.name: metric.value for metric in metrics if isinstance(metric, Counter)}

    def reports(self) -> list[dict[str, Any]]:
        return [report for rank in self._llm.collective_rpc("route_reports") for report in rank]

    def call_workers(self, method: str, *args: Any) -> None:
        self._llm.collective_rpc(method, args=args)

    def update_from_disk(self, folder: str) -> None:
        self._llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def update_in_session(self, folder: str) -> None:
        """The path that RL frameworks take."""
        self._llm.collective_rpc("attach_file_transfer")
        self._llm.collective_rpc("start_weight_update")
        self._llm.collective_rpc("update_weights", args=({"folder": folder},))
        self._llm.collective_rpc("finish_weight_update")

    def update_directly(self, folder: str) -> None:
        """Writes the parameters with no engine method in between."""
        self._llm.collective_rpc("load_weights_directly", args=(folder,))

    def push(self, folder: str, path: str) -> None:
        """An update by one of the engine's paths, which neither waits nor clears a cache."""
        file = f"{folder}/model.safetensors"
        call = self._llm.collective_rpc
        if path == "disk":
            self.update_from_disk(folder)
        elif path == "tensors":
            call("attach_file_transfer")
            call("start_weight_update")
            call("update_weights", args=({"file": file},))
            call("finish_weight_update")
        elif path == "unseen":
            self.update_directly(folder)
        else:
            method = {"model": "load_weights_by_model", "direct": "load_own_parameters"}[path]
            call(method, args=(file,))

    def write_in_process(self, folder: str, *, by_loader: bool) -> None:
        """As a trainer does that shares the worker's process."""
        model = self._llm.llm_engine.model_executor.driver_worker.get_model()
        tensors = load_file(f"{folder}/model.safetensors")
        if by_loader:
            model.load_weights(tensors.items())
        else:
            model.load_state_dict(tensors, strict=False)

    def export(self, folder: str) -> None:
        self._llm.collective_rpc("save_sharded_state", args=(folder,))

    def checksums(self) -> Any:
        return self._llm.collective_rpc("compute_weight_checksums")

    def sleep_and_wake(self, level: int) -> None:
        self._llm.sleep(level)
        self._llm.wake_up()
