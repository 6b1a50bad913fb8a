"""Reads a launch profile, as written for a shell or for `docker run --env-file`."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from kernel_routes import envs, files
from kernel_routes.errors import ConfigError

_MOST_BYTES = 1 << 20
_ASSIGNMENT = re.compile(r"([A-Za-z_][\w-]*)\s*(?:=\s*(.*))?")
_OURS = {variable.name for variable in envs.REGISTRY}
# The engines read these themselves, and forgive neither quotes nor comments.
_THE_ENGINES = {envs.VLLM_BATCH_INVARIANT.name, *envs.PLUGIN_ALLOW_LISTS.values()}


@dataclass
class Profile:
    # A bare name, which passes the caller's value on, maps to None.
    values: dict[str, str | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def _assignment(text: str) -> tuple[str, str | None]:
    match = _ASSIGNMENT.fullmatch(text)
    if match is None:
        raise ValueError("expected NAME=value")
    return match[1], match[2]


def _exported(line: str) -> list[tuple[str, str | None]]:
    """Only a shell takes `export`, so its rules hold."""
    line = re.sub(r"\s+=", "=", line)  # People put spaces around the sign.
    line = re.sub(r"^(\w+)\s*=\s+", r"\1=", line)
    found = [_assignment(word) for word in shlex.split(line, comments=True)]
    if bare := [name for name, value in found[1:] if value is None and not name.isupper()]:
        raise ValueError(f"a shell would leave {bare[0]!r} out of the value. Put that in quotes")
    return found


def _plain(line: str) -> tuple[str, str | None]:
    name, written = _assignment(line)
    if written is None:
        return name, None
    value = envs.unquoted(written)
    if name in _OURS | _THE_ENGINES and value.startswith(("'", '"')):
        raise ValueError("a quote is not closed")
    later = [] if written[:1] in "'\"" else re.findall(r"[\s;]([A-Z][A-Z_\d]*)=", value)
    if later and {name, *later} & (_OURS | _THE_ENGINES):
        raise ValueError(
            f"a shell would set {later[0]} here, and Docker would not. Give it a line of its own"
        )
    return name, value


def read(path: Path) -> Profile:
    # Other encodings can differ only in comments and in values that are not ours.
    lines = files.read_text(path, errors="replace", most_bytes=_MOST_BYTES).splitlines()
    profile = Profile()
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        exported = re.fullmatch(r"export\s+(.*?);?", line)
        try:
            found = _exported(exported[1]) if exported else [_plain(line)]
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}.") from error
        for name, value in found:
            profile.values[name] = profile.values.get(name) if value is None else value
            if name in _THE_ENGINES and not exported and line not in (name, f"{name}={value}"):
                profile.warnings.append(
                    f"{path}, line {number}: Docker would pass quotes or a comment on to the "
                    f"engine. Write {name}={value}"
                )
    return profile
