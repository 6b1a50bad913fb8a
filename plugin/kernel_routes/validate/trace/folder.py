"""Reads the part of a Trace folder that is to be validated."""

import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernel_routes.text import listing, suggestion
from kernel_routes.validate.trace.definitions import Definition, read_definitions
from kernel_routes.validate.trace.documents import (
    FolderError,
    files_under,
    read_json,
    read_json_lines,
)
from kernel_routes.validate.trace.policy import Policy, read_policies
from kernel_routes.validate.trace.solutions import Solution, parse_solution
from kernel_routes.validate.trace.workloads import Workload, parse_workload


@dataclass(frozen=True)
class Problem:
    """A definition, with all that its solutions are held to."""

    definition: Definition
    policy: Policy
    workloads: list[Workload] = field(default_factory=list)


@dataclass(frozen=True)
class Contents:
    problems: dict[str, Problem]
    solutions: list[Solution]  # Grouped by definition.
    unsolved: list[str]  # The chosen definitions that have no solution.


def _select(names: Collection[str], patterns: Sequence[str], kind: str) -> set[str]:
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise FolderError(f"No {kind} matches {pattern!r}. {suggestion(pattern, names)}")
        chosen.update(matches)
    return chosen


def _read_solutions(folder: Path, known: Collection[str], filtered: bool) -> dict[str, Solution]:
    solutions: dict[str, Solution] = {}
    files: dict[str, Path] = {}
    for path in files_under(folder, "solutions", ".json"):
        node = read_json(path)
        if filtered and node["definition"].text() not in known:
            continue
        node["definition"].choice(known)
        solution = parse_solution(node)
        if files.setdefault(solution.name, path) != path:
            node["name"].fail(f"{files[solution.name]} has the same name.")
        solutions[solution.name] = solution
    return solutions


def read_folder(
    folder: Path, definition_patterns: Sequence[str] = (), solution_patterns: Sequence[str] = ()
) -> Contents:
    """Runs none of the folder's code, and opens only the blobs that will be used."""
    if not folder.is_dir():
        raise FolderError(f"{folder} is not a folder.")
    definitions = read_definitions(folder)
    if not definitions:
        raise FolderError(f"{folder} has no definitions/*.json. Is it the data set's root?")
    policies = read_policies(folder, definitions)
    chosen = _select(definitions, definition_patterns, "definition")
    solutions = _read_solutions(folder, chosen, bool(definition_patterns))
    if not solutions:
        which = f" for {listing(sorted(chosen))}" if definition_patterns else ""
        raise FolderError(f"{folder} has no solutions/*.json{which}.")
    selected = [solutions[name] for name in _select(solutions, solution_patterns, "solution")]
    selected.sort(key=lambda solution: (solution.definition, solution.name))
    problems = {
        s.definition: Problem(definitions[s.definition], policies[s.definition]) for s in selected
    }
    seen = set()
    for path in files_under(folder, "workloads", ".jsonl"):
        for node in read_json_lines(path):
            if definition_patterns:
                name = node["definition"].text()
            else:
                name = node["definition"].choice(definitions)
            if name not in problems:
                continue
            workload = parse_workload(node["workload"], definitions[name], folder)
            if (name, workload.uuid) in seen:
                node["workload"]["uuid"].fail("an earlier workload has the same one.")
            seen.add((name, workload.uuid))
            problems[name].workloads.append(workload)
    unsolved = chosen - {solution.definition for solution in solutions.values()}
    return Contents(problems, selected, sorted(unsolved))
