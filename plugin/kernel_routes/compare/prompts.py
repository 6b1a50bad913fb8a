"""The built-in prompts, and the reader of a user's text or JSON Lines file."""

import contextlib
import json
from pathlib import Path

from kernel_routes import files
from kernel_routes.errors import ConfigError

Prompt = str | list[int]

BUILT_IN: tuple[Prompt, ...] = (
    "The tide comes in twice a day because",
    "Question: A crate holds 14 jars. How many jars are in 23 crates?\nAnswer: Step by step,",
    'def merge_sorted(left, right):\n    """Joins two sorted lists."""\n',
    "The lighthouse keeper opened the letter, and",
    "To bake a plain loaf of bread, first",
    "English: The train leaves at nine, so pack tonight.\nFrench:",
    "-- The five customers who spent most last year\nSELECT",
    "Three differences between a virus and a bacterium:\n1.",
    "Dear Ms. Okafor,\n\nThank you for your patience while we",
    '{"city": "Lisbon", "country": "Portugal", "landmarks": [',
    "Claim: the square root of 2 is irrational.\nProof.",
    "Im Herbst ziehen viele Vögel nach Süden, weil",
    "长江是中国最长的河流。它",
    "The printing press changed Europe in several ways. The first",
    "#include <stdio.h>\n\n/* Prints the first twenty primes. */\n",
    "Customer: My laptop will not wake from sleep.\nSupport:",
)
_FIELDS = ("prompt", "prompt_token_ids", "input_ids", "text", "question", "input")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def _prompt(record: object, place: str) -> Prompt:
    if isinstance(record, dict):
        record = next((record[name] for name in _FIELDS if record.get(name)), None)
    if isinstance(record, str) and record:
        return record
    if isinstance(record, list) and record and all(type(i) is int and i >= 0 for i in record):
        return record
    raise ConfigError(
        f"{place}: expected a string, a list of token ids, or an object with one of those "
        f"under {', '.join(_FIELDS)}."
    )


def _parse(line: str, place: str) -> Prompt:
    try:
        return _prompt(json.loads(line), place)
    except ValueError as error:
        raise ConfigError(f"{place}: not JSON ({error}).") from error


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict | list)
    except ValueError:
        return False


def read(path: Path) -> list[Prompt]:
    text = files.read_text(path)
    if "\0" in text:
        raise ConfigError(f"{path} is not text. Save the file as UTF-8.")
    with contextlib.suppress(ValueError):
        whole = json.loads(text)
        if isinstance(whole, list) and whole and not isinstance(whole[0], int):
            return [_prompt(item, f"{path}, item {i}") for i, item in enumerate(whole, start=1)]
    # str.splitlines would also cut at separators that JSON allows inside a string.
    # Files that were joined have a BOM at each seam.
    every_line = (line.lstrip("\ufeff") for line in text.split("\n"))
    lines = {number: line for number, line in enumerate(every_line, start=1) if line.strip()}
    if not lines:
        raise ConfigError(f"{path} has no prompts.")
    if path.suffix.lower() in _JSON_SUFFIXES or _is_record(lines[min(lines)]):
        return [_parse(line, f"{path}, line {number}") for number, line in lines.items()]
    return list(lines.values())
