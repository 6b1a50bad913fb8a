"""Hooks into vLLM and SGLang. The two functions here are for code that runs in a worker."""

from typing import Any


def route_reports() -> list[dict[str, Any]]:
    """The start-up report's data, with call counts up to now, for each model in this process."""
    from kernel_routes.engines import session

    return [current.snapshot() for current in session.all_sessions()]


def weights_changed() -> None:
    """Call after writing weights by means that torch cannot see, such as RDMA or CUDA IPC."""
    from kernel_routes.engines import updates
    from kernel_routes.weights.store import all_stores

    updates.LOG.writes += 1
    for store in all_stores():
        store.invalidate()
