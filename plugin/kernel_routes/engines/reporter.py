"""Collects the running routes' reports in one worker, for the log, the metrics and snapshots."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from kernel_routes import __version__, selection
from kernel_routes.engines import coverage, inventory, metrics, report
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.place import Place
from kernel_routes.engines.report import RouteReport

# Without CUDA graphs, a warm-up may hold no small batch, so the first requests tell more.
_STEPS_TO_WATCH = 16
_IDLE_LAYERS_SHOWN = 5


class Reporter:
    def __init__(
        self, engine: str, arch: str, rank: int, left_out: Mapping[str, str], log: logging.Logger
    ) -> None:
        """`left_out` is the worker's own table, which grows during start-up."""
        self._engine = engine
        self._arch = arch
        self._rank = rank
        self._left_out = left_out
        self._log = log
        self._routes: dict[str, Callable[[], RouteReport]] = {}
        self._inventory: list[coverage.LayerBytes] = []
        self._has_draft_model = False
        self._logged_layers_run: int | None = None
        self.steps_to_watch = 0

    def add_route(self, name: str, get_report: Callable[[], RouteReport]) -> None:
        self._routes[name] = get_report
        found = get_report()
        if not found.calls:
            reasons = Counter(found.declined.values())
            reason = reasons.most_common(1)[0][0] if reasons else "it has none"
            self._log.warning("%s found no layer to serve in this model: %s.", name, reason)

    def has_routes(self) -> bool:
        return bool(self._routes)

    def take_inventory(self, loaded: LoadedModel) -> None:
        self._inventory = inventory.take(loaded)
        self._has_draft_model = loaded.has_draft_model

    def start_watching(self) -> None:
        self.steps_to_watch = _STEPS_TO_WATCH

    def watch_step(self, place: Place) -> None:
        """Logs the report whenever more layers have run, until all of them have."""
        self.steps_to_watch -= 1
        reports = self._reports()
        layers_run = sum(found.layers_run for found in reports.values())
        if place.leads_stage and layers_run != self._logged_layers_run:
            self._log_report(place, reports)
        self._logged_layers_run = layers_run
        if layers_run == sum(len(found.calls) for found in reports.values()):
            self.steps_to_watch = 0
        elif self.steps_to_watch == 1:
            self._warn_of_idle_routes(reports)

    def extra_bytes(self) -> int:
        return sum(found.extra_bytes for found in self._reports().values())

    def samples(self, place: Place, weight_updates: int) -> list[metrics.Sample]:
        reports = self._reports()
        labels = {"replica": str(place.replica), "rank": str(self._rank)}
        served_share = self._coverage(reports).served_share
        return metrics.samples(labels, reports, served_share, weight_updates)

    def snapshot(self, self_checks: Mapping[str, int]) -> dict[str, Any]:
        reports = self._reports()
        return {
            "engine": self._engine,
            "arch": self._arch,
            "rank": self._rank,
            "routes": {name: dataclasses.asdict(found) for name, found in reports.items()},
            "has_draft_model": self._has_draft_model,
            "left_out": dict(self._left_out),
            "self_checks": dict(self_checks),
            "model": dataclasses.asdict(self._coverage(reports)),
        }

    def _reports(self) -> dict[str, RouteReport]:
        return {name: get_report() for name, get_report in self._routes.items()}

    def _coverage(self, reports: Mapping[str, RouteReport]) -> coverage.Coverage:
        serving = [found for found in reports.values() if not found.only_shards]
        served_layers = {layer for found in serving for layer in found.calls}
        extra_bytes = sum(found.extra_bytes for found in serving if not found.only_scratch)
        measured = coverage.measure(self._inventory, served_layers, extra_bytes)
        # The inventory saw sharded parameters at their new size, and stock holds them whole.
        saved_bytes = -sum(found.extra_bytes for found in reports.values() if found.only_shards)
        return dataclasses.replace(measured, weight_bytes=measured.weight_bytes + saved_bytes)

    def _log_report(self, place: Place, reports: Mapping[str, RouteReport]) -> None:
        title = f"kernel-routes {__version__} in {self._engine} on {self._arch}, rank {self._rank}"
        if place.stages > 1:
            title += f", pipeline stage {place.stage + 1} of {place.stages}"
        covered = self._coverage(reports)
        shown = report.render(title, reports, self._left_out, covered, self._has_draft_model)
        self._log.info("%s", shown)

    def _warn_of_idle_routes(self, reports: Mapping[str, RouteReport]) -> None:
        for name, found in reports.items():
            idle = [layer for layer, calls in found.calls.items() if not calls]
            if idle and not found.layers_run:
                self._log.warning(
                    "No call has reached %s so far. Either every batch was too large for it, or "
                    "the engine runs these layers by a path of its own.",
                    name,
                )
            elif idle and selection.find(name).fixes_order:
                self._log.warning(
                    "No call has reached %s in %s. If the engine multiplies those weights itself, "
                    "they are outside its contract.",
                    name,
                    ", ".join(idle[:_IDLE_LAYERS_SHOWN]),
                )
