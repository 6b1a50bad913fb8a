"""A server's cache and time a token at a given load, without and with the routes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernel_routes.gpus import Card
from kernel_routes.planning.caches import LayerCache
from kernel_routes.planning.model import PlannedModel
from kernel_routes.tools.step_time import Load, StepTimer


@dataclass(frozen=True)
class Side:
    """One rank of the stock server, or of the routed one."""

    room: int | None  # The bytes that the weights leave for the cache, if the GPU's are known.
    caches: Sequence[LayerCache]
    packed_caches: Collection[str] = ()
    packed_weights: Mapping[str, int] = field(default_factory=dict)  # Layer -> bytes.
    overlaps: bool = False

    def fits(self) -> bool | None:
        return None if self.room is None else self.room > 0

    def kv_tokens(self) -> int | None:
        """If every layer kept every token."""
        token_bytes = sum(cache.token_bytes for cache in self.caches if not cache.is_borrowed)
        if self.room is None or not token_bytes:
            return None
        return max(0, self.room) // token_bytes


def _has_known_cache(model: PlannedModel) -> bool:
    return any(cache.held_bytes(1) for cache in model.caches)


def _figures(model: PlannedModel, card: Card | None, side: Side, load: Load) -> dict[str, Any]:
    """What is not known is None, and so is the time of a load that does not fit."""
    found: dict[str, Any] = dict.fromkeys(
        ("cache_bytes", "fits", "max_requests", "kv_tokens", "token_ms")
    )
    if not _has_known_cache(model):
        return found
    request_bytes = sum(cache.held_bytes(load.context) for cache in side.caches)
    found["cache_bytes"] = load.requests * request_bytes
    if card is None or side.room is None:
        return found
    found["max_requests"] = max(0, side.room) // request_bytes
    found["kv_tokens"] = found["max_requests"] * load.context
    found["fits"] = load.requests <= found["max_requests"]
    if found["fits"] and card.teraflops:
        timer = StepTimer(card, load)
        microseconds = timer.weights(model.layers, side.packed_weights, overlaps=side.overlaps)
        microseconds += timer.attention(side.caches, side.packed_caches)
        found["token_ms"] = microseconds / 1000
    return found


def summary(
    model: PlannedModel, card: Card | None, sides: Mapping[str, Side], load: Load
) -> dict[str, Any]:
    by_side = {name: _figures(model, card, side, load) for name, side in sides.items()}
    found: dict[str, Any] = {"requests": load.requests, "context": load.context}
    for key in by_side["stock"]:
        found[key] = {name: figures[key] for name, figures in by_side.items()}
    stock, routed = found["token_ms"]["stock"], found["token_ms"]["routed"]
    found["speedup"] = stock / routed if stock and routed else None
    return found


def notes(model: PlannedModel, card: Card | None, load: Load) -> list[str]:
    found = []
    longest = vars(model.text_config).get("max_position_embeddings")
    if longest and load.context > longest:
        found.append(
            f"Its config has {longest:,} positions, so a context of {load.context:,} needs the "
            "server to extend them."
        )
    if not _has_known_cache(model):
        found.append("The size of its cache is not known, so the load has no estimate.")
    elif card is None or card.teraflops is None:
        found.append("A time needs a GPU whose bandwidth is known. Name one, as in --gpu h100.")
    elif model.ranks > 1:
        found.append("The time leaves out the ranks' all-reduces, so the real gain is smaller.")
    return found
