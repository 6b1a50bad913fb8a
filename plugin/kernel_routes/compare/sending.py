"""Sends requests at a chosen concurrency, under a progress bar."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Request = TypeVar("Request")
Reply = TypeVar("Reply")


def send_all(
    send: Callable[[Request], Reply], requests: Sequence[Request], concurrency: int, label: str
) -> Iterator[tuple[int, Reply]]:
    """Yields each request's index and reply as it arrives, and stops at the first failure."""
    waiting = enumerate(requests)
    arrived: queue.SimpleQueue[tuple[int, Reply] | Exception] = queue.SimpleQueue()
    stopped = threading.Event()
    lock = threading.Lock()

    def work() -> None:
        while not stopped.is_set():
            with lock:
                item = next(waiting, None)
            if item is None:
                return
            index, request = item
            try:
                arrived.put((index, send(request)))
            except Exception as error:
                stopped.set()
                arrived.put(error)

    try:
        for _ in range(min(concurrency, len(requests))):
            # Unlike an executor's threads, these do not hold up the exit after an interrupt.
            threading.Thread(target=work, daemon=True).start()
        for _ in tqdm(requests, desc=label, unit="prompt", leave=False, disable=None):
            outcome = arrived.get()
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
    finally:
        stopped.set()
