"""`python -m verl.trainer.main_ppo` on a toy task, with a Ray that stays on this machine."""

import runpy
import sys
from typing import Any

_PROMPTS = ["w5 w6 w7", "w9", "w3 w1 w4 w1 w5", "w2 w7"]


def compute_score(solution_str: str, **_: Any) -> float:
    return solution_str.count("1") / max(1, len(solution_str))


def _write_prompts(file: str) -> None:
    from datasets import Dataset

    usual = {"data_source": "toy", "reward_model": {"style": "rule", "ground_truth": ""}}
    rows = [usual | {"prompt": [{"role": "user", "content": text}]} for text in _PROMPTS]
    Dataset.from_list(rows).to_parquet(file)


def _main() -> None:
    from ray._private.node import Node

    # Even with no dashboard and no usage statistics, this process asks the clouds' metadata hosts.
    Node.start_api_server = lambda *_, **__: None
    _write_prompts("prompts.parquet")
    sys.argv += [f"data.{part}_files=prompts.parquet" for part in ("train", "val")]
    sys.argv.append(f"reward.custom_reward_function.path={__file__}")
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
