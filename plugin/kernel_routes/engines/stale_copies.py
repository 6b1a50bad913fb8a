"""Finds the copies whose weights have changed.

This runs before every step, when the host's caches hold none of these objects, so it touches
as few of them as it can.
"""

import itertools
import operator
from collections.abc import Sequence

from kernel_routes.engines import weight_values
from kernel_routes.engines.weight_copy import WeightCopy


class StaleCopies:
    def __init__(self, copies: Sequence[WeightCopy]) -> None:
        self._copies = copies
        self._sort()

    def _sort(self) -> None:
        self._sorted_at: int | None = weight_values.unpacked_copies_made()
        self._to_ask = [c for c in self._copies if not c.is_only_packed() or c.is_stale()]
        others = set(self._copies).difference(self._to_ask)
        self._tables = [copy.module._parameters for copy in others]
        self._weights = [table["weight"] for table in self._tables]

    def _has_new_parameter(self) -> bool:
        now = map(dict.get, self._tables, itertools.repeat("weight"))
        return any(map(operator.is_not, now, self._weights))

    def invalidate(self) -> None:
        self._sorted_at = None

    def find(self) -> list[WeightCopy]:
        if self._sorted_at != weight_values.unpacked_copies_made() or self._has_new_parameter():
            self._sort()
        stale = [copy for copy in self._to_ask if copy.is_stale()]
        if stale:
            self.invalidate()  # Once they are refreshed, they need not be asked.
        return stale
