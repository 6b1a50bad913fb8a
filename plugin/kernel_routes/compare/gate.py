"""The order of a comparison: the models, the baseline against itself, the candidate, the tasks."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from kernel_routes.compare import verdict
from kernel_routes.compare.prompts import Prompt
from kernel_routes.compare.results import BASELINE, CANDIDATE, Results
from kernel_routes.compare.sending import send_all
from kernel_routes.compare.tasks import Tasks
from kernel_routes.errors import ConfigError


@dataclass(frozen=True)
class Settings:
    model: str | None
    candidate_model: str | None
    max_tokens: int
    concurrency: int
    exact: bool
    tolerance: float
    tasks: Sequence[str]
    repeats: int
    limit: int | None
    margin: float
    allow_code: bool


def _choose_models(results: Results, settings: Settings) -> None:
    baseline, candidate = results.servers
    baseline.choose_model(settings.model)
    candidate.choose_model(settings.candidate_model or settings.model)
    if baseline.model != candidate.model and not settings.candidate_model:
        raise ConfigError(
            f"The servers have different models: {baseline.model!r} and {candidate.model!r}. "
            "If that is meant, name the second with --candidate-model."
        )


def _compare_tokens(
    results: Results, settings: Settings, prompts: Sequence[Prompt]
) -> verdict.Verdict:
    baseline, candidate = results.servers
    # Both must name their tokens alike, and only vLLM can do so by id.
    as_ids = baseline.engine == candidate.engine == "vllm"
    for server in results.servers:  # Warms up, and finds a broken candidate early.
        server.complete(prompts[0], min(2, settings.max_tokens), as_ids=as_ids)
    plan = [(name, baseline, settings.concurrency) for name in (BASELINE, "baseline again")]
    if not settings.exact:
        # Another batch size changes the order of summation, as a route does.
        other = 1 if settings.concurrency > 1 else 4
        plan.append((f"baseline, {other} at a time", baseline, other))
    for name, server, concurrency in (*plan, (CANDIDATE, candidate, settings.concurrency)):
        send = functools.partial(server.complete, max_tokens=settings.max_tokens, as_ids=as_ids)
        run = results.runs[name] = {}
        for index, completion in send_all(send, prompts, concurrency, name):
            run[index] = completion
        results.save()
    *noise, measured = results.agreements().values()
    if settings.exact:
        return verdict.on_bits(measured, noise)
    return verdict.on_gaps(measured, noise, settings.tolerance)


def _compare_scores(results: Results, settings: Settings, tasks: Tasks) -> list[verdict.Verdict]:
    for repeat in range(1, settings.repeats + 1):
        for server in results.servers:
            label = f"{server.role}, tasks {repeat}/{settings.repeats}"
            results.task_runs[server.role].append(tasks.run(server, settings.concurrency, label))
            results.save()
    return [verdict.on_score(score, settings.margin) for score in results.scores()]


def decide(results: Results, settings: Settings, prompts: Sequence[Prompt]) -> verdict.Verdict:
    """Fills `results` as it goes, so that a failure loses nothing."""
    _choose_models(results, settings)
    if not settings.tasks:
        return _compare_tokens(results, settings, prompts)
    with contextlib.closing(Tasks(settings.tasks, settings.limit, settings.allow_code)) as tasks:
        tasks.wait_until_loaded()
        on_tokens = _compare_tokens(results, settings, prompts)
        return verdict.combined([on_tokens, *_compare_scores(results, settings, tasks)])
