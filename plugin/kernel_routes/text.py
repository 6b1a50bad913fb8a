"""Plain-text helpers for reports, commands and errors."""

import difflib
from collections.abc import Iterable, Sequence

_MOST_NAMES = 12


def printable(words: str) -> str:
    """Spells out the characters on which a terminal would act."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in words)


def listing(names: Iterable[str]) -> str:
    names = list(names)
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligns rows of cells in columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the choice nearest to a misspelt word, or a list of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {listing(choices)}."


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes} B"
