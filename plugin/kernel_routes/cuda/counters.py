"""Numbers for the counters that a kernel keeps in its module, and leaves at zero."""

import threading


class CounterRing:
    """Hands them out in a circle, so that concurrent launches share none."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._next = 0
        self._lock = threading.Lock()

    def take(self, count: int) -> int:
        with self._lock:
            first = self._next
            self._next = (first + count) % self._size
        return first
