"""The order of a comparison: the models, the baseline against itself, the candidate, the tasks."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from kernel_routes.compare import agreement, drift, verdict
from kernel_routes.compare.prompts import Prompt
from kernel_routes.compare.results import BASELINE, CANDIDATE, SHIFTED, Results
from kernel_routes.compare.sending import send_all
from kernel_routes.compare.server import Completion, Server, ServerError, shifted
from kernel_routes.compare.tasks import Tasks
from kernel_routes.errors import ConfigError


@dataclass(frozen=True)
class Settings:
    model: str | None
    candidate_model: str | None
    max_tokens: int
    concurrency: int
    exact: bool
    tolerance: float | None  # None judges by the measured noise.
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


def _why_not_scored(servers: Sequence[Server], prompt: Prompt, as_ids: bool) -> str | None:
    contexts = []
    for server in servers:
        try:
            written = server.complete(prompt, 2, as_ids=as_ids, with_ids=True)
            server.score(prompt, written, as_ids=as_ids)
        except ServerError as error:
            return f"Scoring needs `echo` with `logprobs`. {error}"
        contexts.append(written.ids[: -len(written.tokens)] if written.ids else None)
    is_same = not all(contexts) or contexts[0] == contexts[1]
    return None if is_same else "The servers cut a prompt into different tokens."


def _score(results: Results, settings: Settings, prompts: Sequence[Prompt], as_ids: bool) -> None:
    def score(server: Server, text: str, index: int) -> Completion | None:
        prompt = prompts[index]
        written = results.runs[CANDIDATE if text == CANDIDATE else BASELINE][index]
        if text == SHIFTED:
            prompt, written = shifted(prompt, written)
        return server.score(prompt, written, as_ids=as_ids)

    # Both servers score the baseline's text twice, and the candidate scores its own too.
    plan = [(text, server) for text in (BASELINE, SHIFTED) for server in results.servers]
    plan.append((CANDIDATE, results.servers[1]))
    for text, server in plan:
        run = results.scorings[text, server.role] = {}
        send = functools.partial(score, server, text)
        label = f"{server.role} scores the {text}"
        for index, scored in send_all(send, range(len(prompts)), settings.concurrency, label):
            if scored:
                run[index] = scored
        results.save()


def _write(
    results: Results, settings: Settings, prompts: Sequence[Prompt], as_ids: bool, scores: bool
) -> None:
    baseline, candidate = results.servers
    plan = [(name, baseline, settings.concurrency) for name in (BASELINE, "baseline again")]
    if not (settings.exact or scores):
        # Another batch size changes the order of summation, as a route does.
        other = 1 if settings.concurrency > 1 else 4
        plan.append((f"baseline, {other} at a time", baseline, other))
    plan.append((CANDIDATE, candidate, settings.concurrency))
    for name, server, concurrency in plan:
        send = functools.partial(
            server.complete, max_tokens=settings.max_tokens, as_ids=as_ids, with_ids=scores
        )
        run = results.runs[name] = {}
        for index, completion in send_all(send, prompts, concurrency, name):
            run[index] = completion
        results.save()


def _compare_tokens(
    results: Results, settings: Settings, prompts: Sequence[Prompt]
) -> verdict.Verdict:
    baseline, candidate = results.servers
    # Both must name their tokens alike, and only vLLM can do so by id.
    as_ids = baseline.engine == candidate.engine == "vllm"
    for server in results.servers:  # Warms up, and finds a broken candidate early.
        server.complete(prompts[0], min(2, settings.max_tokens), as_ids=as_ids)
    by_noise = not settings.exact and settings.tolerance is None
    why_not_scored = _why_not_scored(results.servers, prompts[0], as_ids) if by_noise else None
    _write(results, settings, prompts, as_ids, scores=by_noise and not why_not_scored)
    *noise, measured = results.agreements().values()
    if settings.exact:
        return verdict.on_bits(measured, noise)
    if settings.tolerance is not None:
        return verdict.on_gaps(measured, noise, settings.tolerance)
    if why_not_scored:
        return verdict.without_noise(measured, noise, why_not_scored)
    _score(results, settings, prompts, as_ids)
    ours, theirs = results.texts(BASELINE), results.texts(CANDIDATE)
    noise.append(agreement.measure(ours.written, ours.as_rescored()))
    try:
        results.drift = drift.measure(ours, theirs)
    except drift.CannotTellError as error:
        return verdict.without_noise(measured, noise, str(error))
    return verdict.on_drift(results.drift, measured, noise)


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
