"""Reading files as people save them, and writing files that are never seen half done."""

import contextlib
import json
import re
import uuid
from pathlib import Path

from kernel_routes.errors import ConfigError

MOST_BYTES = 64 << 20


def read_text(path: Path, *, errors: str = "strict", most_bytes: int = MOST_BYTES) -> str:
    """Takes UTF-8, UTF-16 and UTF-32, with a BOM or without, and any line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
        if len(raw) > most_bytes:
            raise ConfigError(f"{path} is over the limit of {most_bytes >> 20} MiB.")
        return re.sub(r"\r*\n|\r", "\n", raw.decode(json.detect_encoding(raw), errors))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from error


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")


def publish(path: Path, content: bytes) -> None:
    """By rename, so that a failed write leaves the old file whole."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
