"""What tests and benchmarks do to an SGLang engine. vllm_driver.py has the same methods."""

import json
import os
import time
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from sglang import Engine
from sglang.srt.utils import MultiprocessingSerializer


def _check(result: Any) -> None:
    success = result[0] if isinstance(result, tuple) else result.success
    if not success:
        raise RuntimeError(str(result))


def _likeliest(info: dict[str, Any]) -> list[dict[int, float]]:
    steps = info.get("output_token_logprobs", ()), info.get("output_top_logprobs", ())
    return [
        {token: value for value, token, _ in (chosen, *top)}
        for chosen, top in zip(*steps, strict=True)
    ]


class Driver:
    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        if arguments.get("enable_lora"):
            os.environ["HARNESS_LORA"] = "1"
        self._engine = Engine(
            model_path=model,
            host="127.0.0.1",
            **{"disable_radix_cache": True, "log_level": "info"} | arguments,
        )

    def _run(self, tokens: int, temperature: float = 0, extra: Any = (), **request: Any) -> Any:
        sampling = {"temperature": temperature, "max_new_tokens": tokens, "ignore_eos": True}
        return self._engine.generate(sampling_params=sampling | dict(extra), **request)

    def _wait_until_idle(self) -> None:
        """A request's answer can arrive before the scheduler has let go of it."""
        for _ in range(100):
            if self._engine.flush_cache().success:
                return
            time.sleep(0.1)
        raise TimeoutError("SGLang stayed busy.")

    def complete(self, prompt: str, tokens: int) -> str:
        return self._run(tokens, prompt=prompt)["text"]

    def log_probabilities(
        self, prompts: list[list[int]], tokens: int, lora: str | None = None
    ) -> list[list[dict[int, float]]]:
        """For each prompt and greedy step, the five likeliest tokens, the chosen one first."""
        adapters = ["adapter"] * len(prompts) if lora else None
        outputs = self._run(
            tokens, input_ids=prompts, return_logprob=True, top_logprobs_num=5, lora_path=adapters
        )
        for reason in (output["meta_info"]["finish_reason"] for output in outputs):
            if reason["type"] == "abort":
                raise RuntimeError(reason["message"])
        return [_likeliest(output["meta_info"]) for output in outputs]

    def attempt(self, prompts: list[list[int]], tokens: int) -> list[tuple[str | None, Any]]:
        """For each prompt, its error if it failed, and the log-probabilities that it got."""
        errors: list[str | None] = [None] * len(prompts)
        steps: list[Any] = [[]] * len(prompts)
        # Without streaming, one failure is raised for the whole batch.
        request = {"return_logprob": True, "top_logprobs_num": 5, "stream": True}
        for chunk in self._run(tokens, input_ids=prompts, **request):
            index, info = chunk["index"], chunk["meta_info"]
            errors[index] = (info["finish_reason"] or {}).get("message")
            steps[index] = _likeliest(info) or steps[index]
        return list(zip(errors, steps, strict=True))

    def sample(
        self, prompts: list[list[int]], tokens: int, temperature: float = 1.0, **sampling: Any
    ) -> list[list[tuple[int, float]]]:
        """For each prompt, the sampled tokens and their log-probabilities."""
        outputs = self._run(tokens, temperature, sampling, input_ids=prompts, return_logprob=True)
        steps = (output["meta_info"]["output_token_logprobs"] for output in outputs)
        return [[(token, value) for value, token, _ in each] for each in steps]

    def score(self, ids: list[int]) -> list[float]:
        """The log-probabilities of a prompt's own tokens, from its second."""
        output = self._run(1, input_ids=ids, return_logprob=True, logprob_start_len=0)
        return [value for value, *_ in output["meta_info"]["input_token_logprobs"][1:]]

    def chat_defaults(self) -> dict[str, Any]:
        """What a chat request gets for the sampling settings that it leaves out."""
        return self._engine.tokenizer_manager.model_config.get_default_sampling_params()

    def cached_tokens(self, prompt: list[int]) -> int:
        """How many of the prompt's tokens a request finds in the prefix cache."""
        return self._run(1, input_ids=prompt)["meta_info"]["cached_tokens"]

    def verifications(self, prompt: list[int], tokens: int) -> int:
        """How many speculative steps it takes to generate that many tokens."""
        return self._run(tokens, input_ids=prompt)["meta_info"]["spec_verify_ct"]

    def sample_across_update(
        self, prompt: list[int], tokens: int, folder: str
    ) -> list[tuple[int, float]]:
        """As `sample`, with new weights after the first tokens."""
        from sglang.srt.managers import io_struct

        manager = self._engine.tokenizer_manager
        wait = self._engine.loop.run_until_complete
        chunks = self._run(tokens, 1.0, input_ids=prompt, return_logprob=True, stream=True)
        next(chunks)
        wait(manager.pause_generation(io_struct.PauseGenerationReqInput(mode="in_place")))
        try:
            self.push(folder, "tensors")
        finally:
            wait(manager.continue_generation(io_struct.ContinueGenerationReqInput()))
        *_, last = chunks
        return [(token, value) for value, token, _ in last["meta_info"]["output_token_logprobs"]]

    def reports(self) -> list[dict[str, Any]]:
        for _ in range(2):  # Each worker then writes its report; the second call waits for all.
            self._wait_until_idle()
        files = Path(os.environ["HARNESS_REPORTS"]).glob("*.json")
        found = [report for file in files for report in json.loads(file.read_text())]
        return sorted(found, key=lambda report: report["rank"])

    def update_from_disk(self, folder: str) -> None:
        self._wait_until_idle()
        _check(self._engine.update_weights_from_disk(folder, load_format="safetensors"))

    def update_in_session(self, folder: str) -> None:
        """The path that RL frameworks take."""
        tensors = load_file(Path(folder, "model.safetensors"))
        self._wait_until_idle()
        has_sessions = hasattr(self._engine, "begin_weight_update")
        if has_sessions:
            _check(self._engine.begin_weight_update())
        results = [self._engine.update_weights_from_tensor(list(tensors.items()))]
        if has_sessions:
            results.append(self._engine.end_weight_update())
        for result in results:
            _check(result)

    def push(self, folder: str, path: str) -> None:
        """An update by one of the engine's paths, which neither waits nor clears a cache."""
        from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

        if path == "disk":
            _check(self._engine.update_weights_from_disk(folder, load_format="safetensors"))
            return
        tensors: Any = list(load_file(Path(folder, "model.safetensors")).items())
        if path == "bucket":
            bucket = FlattenedTensorBucket(named_tensors=tensors)
            flat = {"flattened_tensor": bucket.get_flattened_tensor()}
            flat["metadata"] = bucket.get_metadata()
            ranks = range(self._engine.server_args.tp_size)
            tensors = [MultiprocessingSerializer.serialize(flat) for _ in ranks]
        load_format = {"tensors": None, "bucket": "flattened_bucket", "direct": "direct"}[path]
        _check(self._engine.begin_weight_update())
        result = self._engine.update_weights_from_tensor(tensors, load_format, flush_cache=False)
        _check(self._engine.end_weight_update())
        _check(result)

    def export(self, folder: str) -> None:
        self._engine.save_sharded_model(path=folder, pattern=None, max_size=None)

    def checksums(self) -> Any:
        from sglang.srt.managers.io_struct import CheckWeightsReqInput

        call = self._engine.tokenizer_manager.check_weights(CheckWeightsReqInput(action="checksum"))
        result = self._engine.loop.run_until_complete(call)
        _check(result)
        return result[2:]

    def sleep_and_wake(self, level: int) -> None:
        self._wait_until_idle()
        self._engine.release_memory_occupation()
        self._engine.resume_memory_occupation()
