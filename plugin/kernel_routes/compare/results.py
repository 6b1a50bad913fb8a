"""What a comparison has gathered so far, and the file that keeps it."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from kernel_routes import files
from kernel_routes.compare import agreement, scores
from kernel_routes.compare.drift import Drift, Texts
from kernel_routes.compare.server import Completion, Server
from kernel_routes.compare.verdict import Outcome, Verdict
from kernel_routes.errors import ConfigError

BASELINE, CANDIDATE, SHIFTED = "baseline", "candidate", "shifted baseline"


def new_file(path: Path | None) -> Path:
    """Creates the file at once, so that a bad name fails before any work."""
    chosen = path or Path(f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json")
    try:
        chosen.touch(exist_ok=False)
    except FileExistsError:
        raise ConfigError(f"{chosen} exists. Give --output a new name.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {chosen}: {error.strerror}. See --output.") from error
    return chosen


def _ms_per_token(run: agreement.Run) -> float | None:
    times = [1000 * each.seconds / len(each.tokens) for each in run.values() if each.tokens]
    return median(times) if times else None


@dataclass
class Results:
    path: Path
    servers: tuple[Server, Server]
    settings: dict[str, Any]
    verdict: Verdict = field(default=Verdict(Outcome.UNDECIDED, "The comparison did not finish."))
    runs: dict[str, dict[int, Completion]] = field(default_factory=dict)
    # By the text, and the server that scored it.
    scorings: dict[tuple[str, str], dict[int, Completion]] = field(default_factory=dict)
    drift: Drift | None = None
    task_runs: dict[str, list[scores.TaskRun]] = field(
        default_factory=lambda: {BASELINE: [], CANDIDATE: []}
    )

    def agreements(self) -> dict[str, agreement.Agreement]:
        """Each later run against the baseline's first."""
        return {
            name: agreement.measure(self.runs[BASELINE], run)
            for name, run in self.runs.items()
            if name != BASELINE and run
        }

    def texts(self, role: str) -> Texts:
        scored = (self.scorings[text, role] for text in (role, BASELINE, SHIFTED))
        return Texts(self.runs[role], *scored)

    def scores(self) -> list[scores.Score]:
        return scores.compare(self.task_runs[BASELINE], self.task_runs[CANDIDATE])

    def summary(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict.outcome.name.lower(),
            "reason": self.verdict.reason,
            "servers": {each.role: {"url": each.url, "model": each.model} for each in self.servers},
            "settings": self.settings,
            "agreement": {name: asdict(each) for name, each in self.agreements().items()},
            "drift": asdict(self.drift) if self.drift else None,
            "ms_per_token": {name: _ms_per_token(run) for name, run in self.runs.items()},
            "scores": [asdict(score) for score in self.scores()],
            "output": str(self.path),
        }

    def save(self) -> None:
        scorings = {f"{by} scores the {text}": run for (text, by), run in self.scorings.items()}
        completions = {
            name: [{"prompt": index + 1, **vars(run[index])} for index in sorted(run)]
            for name, run in (self.runs | scorings).items()
        }
        everything = self.summary() | {"completions": completions, "task_runs": self.task_runs}
        files.publish(self.path, json.dumps(everything).encode() + b"\n")
