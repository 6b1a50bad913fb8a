"""GRPO in TRL on sums of two digits, with TRL's trainer and with ours, and a chart of both.

    python benchmarks/grpo.py train stock stock.json
    python benchmarks/grpo.py train kernel-routes ours.json
    python benchmarks/grpo.py chart stock.json ours.json docs/grpo.png

A completion earns 1 if its first number is the sum. vLLM is colocated, so each run is a process.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

_RATIO = "sampling/raw_importance_sampling_ratio"
_WARM_UP_STEPS = 3  # They compile kernels, and ours compares two batches with the server's.


def is_right(completions: list[str], total: list[int], **_: Any) -> list[float]:
    firsts = [re.findall(r"\d+", text)[:1] for text in completions]
    return [float(first == [str(each)]) for first, each in zip(firsts, total, strict=True)]


def clock() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(owner: object, method: str) -> list[float]:
    """The list gets the seconds of each later call."""
    original = getattr(owner, method)
    seconds = []

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = clock()
        result = original(*args, **kwargs)
        seconds.append(clock() - start)
        return result

    setattr(owner, method, timed)
    return seconds


def train(options: argparse.Namespace) -> None:
    import torch
    import trl
    from datasets import Dataset

    import kernel_routes.trl
    from engine_harness.trl_driver import use_small_engine
    from transformers import TrainerCallback

    on_gpu = torch.cuda.is_available()
    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(clock())

    if options.arguments:
        use_small_engine(options.arguments)
    pairs = [(a, b) for a in range(10) for b in range(10)]
    sums = [{"prompt": f"Question: What is {a} + {b}?\nAnswer:", "total": a + b} for a, b in pairs]
    kind = trl.GRPOTrainer if options.trainer == "stock" else kernel_routes.trl.GRPOTrainer
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            use_vllm=True,
            use_cpu=not on_gpu,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            num_generations=8,
            max_completion_length=options.tokens,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            vllm_gpu_memory_utilization=0.1,
            vllm_max_model_length=128,
            vllm_importance_sampling_mode="token_truncate",  # TRL then logs each token's ratio.
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = kind(options.model, is_right, config, Dataset.from_list(sums), callbacks=[Clock])
        updates = time_calls(trainer.vllm_generation, "sync_weights")
        rollouts = time_calls(trainer.vllm_generation, "generate")
        step_ends.append(clock())
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    steps = [
        {
            "reward": log["reward"],
            "least_ratio": log[f"{_RATIO}/min"],
            "largest_ratio": log[f"{_RATIO}/max"],
            "largest_difference": log["sampling/sampling_logp_difference/max"],
            "seconds": step_ends[i + 1] - step_ends[i],
            "update_seconds": updates[i],
            "rollout_seconds": rollouts[i],
        }
        for i, log in enumerate(logs)
    ]
    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    run = {
        "trainer": options.trainer,
        "model": Path(options.model).name,
        "device": device,
        "versions": {name: version(name) for name in ("torch", "transformers", "trl", "vllm")},
        "vllm_arguments": options.arguments,
        "steps": steps,
    }
    options.result.write_text(json.dumps(run, indent=1) + "\n")
    print(summary(run))
    update, rollout = (step_seconds(run, part) for part in ("update_seconds", "rollout_seconds"))
    print(f"Of a step, the server's update takes {update:.2f} s and the rollout {rollout:.2f} s.")


def step_seconds(run: dict[str, Any], part: str = "seconds") -> float:
    steps = run["steps"][_WARM_UP_STEPS:] or run["steps"]
    return statistics.median(step[part] for step in steps)


def summary(run: dict[str, Any]) -> str:
    steps = run["steps"]
    rewards = [step["reward"] for step in steps]
    equal = sum(step["largest_difference"] == 0 for step in steps)
    return (
        f"{run['trainer']} on {run['device']}: equal bits in {equal} of {len(steps)} steps, "
        f"ratios from {min(step['least_ratio'] for step in steps):.3f} to "
        f"{max(step['largest_ratio'] for step in steps):.3f}, reward "
        f"{statistics.mean(rewards[:5]):.2f} in the first five steps and "
        f"{statistics.mean(rewards[-5:]):.2f} in the last, {step_seconds(run):.2f} s a step"
    )


def chart(options: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    rewards, ratios = figure.subplots(1, 2)
    for file, color in ((options.stock, "tab:gray"), (options.ours, "tab:blue")):
        run = json.loads(file.read_text())
        numbers = range(1, len(run["steps"]) + 1)
        label = f"{run['trainer']}, {step_seconds(run):.2f} s a step"
        rewards.plot(numbers, [step["reward"] for step in run["steps"]], color=color, label=label)
        for bound in ("least_ratio", "largest_ratio"):
            ratios.plot(numbers, [step[bound] for step in run["steps"]], color=color)
        print(summary(run))
    rewards.set(xlabel="Step", title="Share of right answers", ylim=(0, 1.05))
    rewards.legend()
    ratios.set(xlabel="Step", title="Least and largest importance ratio of a token")
    figure.suptitle(f"GRPO on {run['model']}, {run['device']}")
    figure.savefig(options.picture, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    training = commands.add_parser("train")
    training.set_defaults(run=train)
    training.add_argument("trainer", choices=["stock", "kernel-routes"])
    training.add_argument("result", type=Path)
    training.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    training.add_argument("--steps", type=int, default=30)
    training.add_argument("--batch", type=int, default=128, help="completions in a step")
    training.add_argument("--tokens", type=int, default=16, help="the most in a completion")
    training.add_argument("--arguments", type=json.loads, help="for vLLM, as JSON")
    charting = commands.add_parser("chart")
    charting.set_defaults(run=chart)
    for name in ("stock", "ours", "picture"):
        charting.add_argument(name, type=Path)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
