"""Reads a launch profile, as written for a shell or for `docker run --env-file`."""

import re
import shlex
from pathlib import Path

from kernel_routes import files
from kernel_routes.errors import ConfigError

_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_][\w-]*)\s*(?:=\s*(.*))?")


def _unquote(value: str) -> str:
    if value.startswith(("'", '"')):
        return " ".join(shlex.split(value, comments=True))
    return re.split(r"(?:^|\s)#", value)[0].strip()


def read(path: Path) -> dict[str, str | None]:
    """The file's variables. A bare name, which passes the caller's value on, maps to None."""
    # Other encodings can differ only in comments and in values that are not ours.
    lines = files.read_text(path, errors="replace").splitlines()
    values: dict[str, str | None] = {}
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        match = _ASSIGNMENT.fullmatch(line)
        if match is None:
            raise ConfigError(f"{path}, line {number}: expected NAME=value.")
        name, value = match.groups()
        try:
            values[name] = values.get(name) if value is None else _unquote(value)
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}.") from error
    return values
