"""JSON whose every value knows its file, line and field, and paths that stay in their folder."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from kernel_routes.errors import KernelRoutesError
from kernel_routes.files import read_text
from kernel_routes.text import suggestion

_SEPARATORS = re.compile(r"[\s,:]*")


class FolderError(KernelRoutesError):
    """A Trace folder has a malformed file, or cannot take what is to be written."""


def inside(folder: Path, path: str | Path) -> Path:
    """`folder / path`, unless it leaves the folder, by name or through a link."""
    if not Path(os.path.realpath(folder / path)).is_relative_to(os.path.realpath(folder)):
        raise FolderError(f"{path} leads out of {folder}. Copy it in.")
    return folder / path


def file_name(name: str) -> str:
    """Names are free text, and must not act as paths."""
    return re.sub(r"^\.|[^\w.+-]", "_", name)[:100]


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]


def _position(source: str, keys: tuple[str | int, ...]) -> int:
    """Where the value at `keys` starts, or its nearest parent if it is absent."""
    decode = json.JSONDecoder().raw_decode

    def skip(at: int) -> int:
        match = _SEPARATORS.match(source, at)
        return match.end() if match else at

    start = skip(0)
    for step in keys:
        at = skip(start + 1)
        index = 0
        while source[at] not in "]}":
            key = index
            if source[start] == "{":
                key, at = decode(source, at)
                at = skip(at)
            if key == step:
                break
            _, end = decode(source, at)
            at = skip(end)
            index += 1
        else:
            break
        start = at
    return start


@dataclass(frozen=True)
class Node:
    """A JSON value. An absent field is a node whose value is None."""

    value: Any
    file: str
    source: str
    first_line: int = 1
    keys: tuple[str | int, ...] = ()

    @property
    def place(self) -> str:
        line = self.first_line + self.source.count("\n", 0, _position(self.source, self.keys))
        field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in self.keys)
        return f"{self.file}:{line}" + (f": {field.removeprefix('.')}" if field else "")

    def fail(self, message: str) -> NoReturn:
        raise FolderError(f"{self.place}: {message}")

    def expect(self, holds: bool, expected: str) -> Any:
        if not holds:
            found = "nothing" if self.value is None else json.dumps(self.value, ensure_ascii=False)
            self.fail(f"expected {expected}, found {found[:60]}.")
        return self.value

    def _child(self, step: str | int, value: Any) -> "Node":
        return Node(value, self.file, self.source, self.first_line, (*self.keys, step))

    def __getitem__(self, key: str) -> "Node":
        fields = self.expect(isinstance(self.value, _Object), "an object")
        if key in fields.repeated:
            self._child(key, None).fail("is given twice.")
        return self._child(key, fields.get(key))

    def fields(self, allowed: Collection[str] | None = None) -> dict[str, "Node"]:
        """An object's fields. An absent object has none."""
        if self.value is None:
            return {}
        for key in self.expect(isinstance(self.value, _Object), "an object"):
            if allowed is not None and key not in allowed:
                self[key].fail(f"is not known here. {suggestion(key, allowed)}")
        return {key: self[key] for key in self.value}

    def elements(self) -> list["Node"]:
        """A list's elements. An absent list has none."""
        values = self.expect(isinstance(self.value, list | None), "a list") or []
        return [self._child(index, value) for index, value in enumerate(values)]

    def text(self) -> str:
        return str(self.expect(isinstance(self.value, str) and self.value != "", "text"))

    def choice(self, choices: Collection[str]) -> str:
        if self.text() not in choices:
            self.fail(f"{self.value!r} is not known here. {suggestion(self.value, choices)}")
        return self.text()

    def count(self) -> int:
        holds = type(self.value) is int and 0 <= self.value < 2**63
        return int(self.expect(holds, "a whole number from 0"))

    def amount(self) -> float:
        holds = type(self.value) in (int, float) and 0 <= self.value < math.inf
        return float(self.expect(holds, "a number from 0"))

    def flag(self, default: bool) -> bool:
        self.expect(isinstance(self.value, bool | None), "true or false")
        return default if self.value is None else bool(self.value)


def parse(source: str, file: str, first_line: int = 1) -> Node:
    try:
        return Node(json.loads(source, object_pairs_hook=_Object), file, source, first_line)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise FolderError(f"{file}:{line}: not JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise FolderError(f"{file}:{first_line}: not readable as JSON: {error}") from None


def read_json(path: Path) -> Node:
    return parse(read_text(path), str(path))


def read_json_lines(path: Path) -> Iterator[Node]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield parse(line, str(path), number)


def files_under(folder: Path, part: str, suffix: str) -> Iterator[Path]:
    """Hidden files are left out: they are editors' and archivers' own."""
    seen = set()
    for parent, folders, files in os.walk(inside(folder, part), followlinks=True):
        real = os.path.realpath(inside(folder, Path(parent).relative_to(folder)))
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if name.lower().endswith(suffix) and not name.startswith("."):
                yield inside(folder, Path(parent, name).relative_to(folder))
