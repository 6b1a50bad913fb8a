"""Reads a user's prompts: lines of text, JSON, JSON Lines, or a table with a header."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernel_routes import files
from kernel_routes.compare import prompt_records
from kernel_routes.compare.prompt_records import FIELDS, normal
from kernel_routes.compare.prompts import Prompt
from kernel_routes.errors import ConfigError

Records = Iterator[tuple[str, object]]  # Each with its place, such as "line 3".
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t"


def _whole_json(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _json_lines(lines: dict[int, str]) -> Records:
    for number, line in lines.items():
        try:
            yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"line {number}: not JSON ({error}).") from error


def _delimiter(header: str, fields: Sequence[str]) -> str | None:
    """The delimiter at which this line splits into names that include a column of prompts."""
    for delimiter in _DELIMITERS:
        names = {normal(cell.replace('"', "")) for cell in header.split(delimiter)}
        if names.intersection(fields or FIELDS):
            return delimiter
    return None


def _rows(text: str, delimiter: str, *, skip_spaces: bool) -> Records:
    csv.field_size_limit(files.MOST_BYTES)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True
    )
    header: list[str] = []
    start = 1
    try:
        for row in reader:
            place = f"line {start}"
            start = reader.line_num + 1
            if not "".join(row).strip() or [*map(normal, row)] == header:
                continue
            if not header:
                header = [*map(normal, row)]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise ConfigError(f"{place}: two columns are called {twice[0]}.")
                continue
            cells = list(itertools.zip_longest(header, row, fillvalue=""))
            # pandas leaves the first column, its index, without a heading.
            if any(cell.strip() for name, cell in cells[1:] if not name):
                raise ConfigError(
                    f"{place}: a cell has no heading. Put text that has a {delimiter!r} in quotes."
                )
            yield place, dict(cells)
    except csv.Error as error:
        raise ConfigError(f"line {start}: not CSV ({error}). Check its quotes.") from error


def _records(text: str, suffix: str, fields: Sequence[str]) -> Records:
    # str.splitlines would also cut at separators that JSON allows inside a string.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        return iter(())
    whole = _whole_json(text)
    first = min(lines)
    if isinstance(whole, list) and whole and not isinstance(whole[0], int):
        items = [whole] if prompt_records.is_chat(whole) else whole
        return ((f"item {number}", item) for number, item in enumerate(items, start=1))
    if isinstance(whole, dict):
        return iter([(f"line {first}", whole)])
    if suffix in _JSON_SUFFIXES or isinstance(_whole_json(lines[first]), dict | list):
        return _json_lines(lines)
    delimiter = _delimiter(lines[first], fields)
    # Spreadsheets save tables as .txt too. A sentence has spaces, and is no header.
    is_header = delimiter and delimiter in lines[first] and " " not in lines[first]
    if delimiter and (suffix in _TABLE_SUFFIXES or is_header):
        return _rows(text, delimiter, skip_spaces=f"{delimiter} " in lines[first])
    if suffix in _TABLE_SUFFIXES or fields:
        raise ConfigError(
            f"line {first}: expected a header with a column called {', '.join(fields or FIELDS)}. "
            "--prompt-fields names other columns, and a .txt file is one prompt a line."
        )
    return ((f"line {number}", line) for number, line in lines.items())


def read(path: Path, fields: Sequence[str] = ()) -> list[Prompt]:
    # Concatenated files have a BOM at the start of each part.
    text = re.sub("(?m)^\ufeff+", "", files.read_text(path))
    if "\0" in text:
        raise ConfigError(f"{path} is not text. Save the file as UTF-8.")
    fields = [normal(name) for name in fields]
    prompts = []
    try:
        for place, record in _records(text, path.suffix.lower(), fields):
            try:
                prompts.append(prompt_records.prompt_of(record, fields))
            except ConfigError as error:
                raise ConfigError(f"{place}: {error}.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None
    if not prompts:
        raise ConfigError(f"{path} has no prompts.")
    return prompts
