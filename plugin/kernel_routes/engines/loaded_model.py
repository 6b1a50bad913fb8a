"""What an engine tells the routes once a model is built, and again when it is loaded."""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kernel_routes.autotune.decision import UNMEASURED, Verdict
from kernel_routes.engines.report import RouteReport
from kernel_routes.errors import RouteError
from kernel_routes.weights.store import WeightStore, memory_bound


@dataclass
class LoadedModel:
    model: nn.Module
    ties_embeddings: bool
    offloads_weights: bool
    kv_room: int  # The bytes that the KV cache would get with no route on.
    kv_floor: int  # The bytes below which the engine would not start.
    weights_pool: Callable[[], AbstractContextManager[Any]]  # Memory that sleep mode releases.
    log: logging.Logger
    runner: Any = None  # SGLang's, which holds what it has resolved for this model.
    can_sleep: bool = False
    storage_user: str | None = None  # A feature of the engine that needs the weights' storage.
    storage_owner: str | None = None  # Another process, which freeing them here would not reach.
    has_draft_model: bool = False
    is_last_stage: bool = True  # Of a pipeline. The others may hold a head, and never use it.
    is_invariant: bool = False  # Every route must then keep its bits in any batch.
    # By route and shape, for the routes that start-up has timed.
    verdicts: dict[str, dict[str, Verdict]] = field(default_factory=dict)
    # What the routes that came earlier have taken.
    owners: dict[nn.Module, str] = field(default_factory=dict)
    on_main_stream: set[nn.Module] = field(default_factory=set)  # Layers of shared experts.
    reports: dict[str, Callable[[], RouteReport]] = field(default_factory=dict)
    attention: Any = None  # The `PagedAttention` that has replaced the engine's backend.

    @functools.cached_property
    def store(self) -> WeightStore:
        bound = memory_bound(self.kv_room, self.kv_floor)
        return WeightStore(self.log, bound, self.weights_pool, self.can_sleep)

    @property
    def device(self) -> torch.device:
        """Offloaded weights are on the CPU, but not all are offloaded."""
        devices = {parameter.device for parameter in self.model.parameters()}
        return max(devices, key=lambda device: device.type == "cuda")

    def verdict(self, route: str, shape: str) -> Verdict | None:
        """None if the route does not depend on calibration here."""
        if route not in self.verdicts:
            return None
        return self.verdicts[route].get(shape, UNMEASURED)

    def require_resident_weights(self) -> None:
        if self.offloads_weights:
            raise RouteError("The engine offloads weights, so they do not stay in one place.")
