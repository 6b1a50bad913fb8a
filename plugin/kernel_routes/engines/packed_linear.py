"""The packed-linear route over a whole model: which layers to pack, and keeping them fresh."""

import time
from collections.abc import Iterable

import torch

from kernel_routes import envs, text
from kernel_routes.engines.linear_layers import LinearLayer
from kernel_routes.engines.packed_layer import PackedLayer
from kernel_routes.engines.report import RouteReport
from kernel_routes.engines.session import LoadedModel
from kernel_routes.errors import RouteError
from kernel_routes.formats import packed
from kernel_routes.ops import eligibility, linear_cuda

_DEFAULT_SHARE_OF_KV_ROOM = 1 / 3


def memory_bound(kv_room: int, kv_floor: int) -> int:
    bound, kv_room = envs.MAX_EXTRA_MEMORY.get(), max(0, kv_room)
    if bound is None:
        return max(0, min(int(kv_room * _DEFAULT_SHARE_OF_KV_ROOM), kv_room - kv_floor))
    return int(kv_room * bound.share) if bound.share is not None else bound.nbytes or 0


class PackedLinear:
    def __init__(self, loaded: LoadedModel, layers: Iterable[LinearLayer]) -> None:
        if loaded.offloads_weights:
            raise RouteError("The engine offloads weights, so they do not stay in one place.")
        started = time.perf_counter()
        self._log = loaded.log
        self._bound = memory_bound(loaded.kv_room, loaded.kv_floor)
        self._declined: dict[str, str] = {}
        self._routed = self._route(layers)
        surveys = self._plan()
        for layer in surveys:
            if layer.weight.is_cuda:
                linear_cuda.preload(layer.weight, eligibility.max_tokens(layer.weight))
        # Only the copies go in the engine's pool; it never gives back what temporaries took.
        with loaded.weights_pool():
            copies = [packed.allocate(k.weight, v, keep_original=True) for k, v in surveys.items()]
        for (layer, found), copy in zip(surveys.items(), copies, strict=True):
            packed.write(copy, layer.weight, found)
            layer.packed = copy
        self._served = list(surveys)
        self._extra_bytes = sum(copy.nbytes for copy in copies)
        self._seconds = time.perf_counter() - started

    def _route(self, layers: Iterable[LinearLayer]) -> list[PackedLayer]:
        """Decides by configuration alone: this shapes the graph that an engine caches."""
        owners: dict[int, PackedLayer] = {}
        for layer in layers:
            reason = layer.obstacle or eligibility.obstacle(layer.module.weight)
            if reason is None:
                weight = layer.module.weight
                if weight.is_inference():
                    reason = "it was made in inference mode, where writes cannot be noticed"
                elif owner := owners.get(weight.data_ptr()):
                    reason = f"it shares its weight with {owner.name}"
                else:
                    owners[weight.data_ptr()] = PackedLayer(
                        layer.name, layer.module, eligibility.max_tokens(weight)
                    )
            if reason is not None:
                self._declined[layer.name] = reason
        return list(owners.values())

    def _plan(self) -> dict[PackedLayer, packed.Survey]:
        """Decides by the values and the memory."""
        no_room = f"past the bound of {text.size(self._bound)} ({envs.MAX_EXTRA_MEMORY.name})"
        surveys, left = {}, self._bound
        for layer in self._routed:
            found = packed.survey(layer.weight)
            if found.nbytes >= layer.weight.nbytes:
                self._declined[layer.name] = "it would not shrink: too many values are escapes"
            elif found.nbytes > left:
                self._declined[layer.name] = no_room
            else:
                surveys[layer] = found
                left -= found.nbytes
        if not surveys and no_room in self._declined.values():
            raise RouteError(
                f"There is no room for packed weights: every layer is {no_room}. "
                "Raise that, give the engine more memory, or shorten its context."
            )
        return surveys

    def copies(self) -> list[torch.Tensor]:
        return [layer.packed.data for layer in self._served if layer.packed]

    def invalidate(self) -> None:
        for layer in self._served:
            layer.invalid = True

    def refresh(self) -> None:
        stale = [layer for layer in self._served if layer.is_stale()]
        if not stale:
            return
        with torch.inference_mode(False), torch.no_grad():
            for layer in stale:
                layer.refresh()
        if overflowed := [layer.name for layer in stale if layer.overflowed]:
            self._log.warning(
                "packed-linear: %d updated weights (%s first) have more escapes than were "
                "reserved. They are read unpacked, which is right but slower, until an update "
                "fits or the server restarts.",
                len(overflowed),
                overflowed[0],
            )

    def report(self) -> RouteReport:
        notes = []
        if self._served:
            weights = sum(layer.weight.numel() for layer in self._served)
            notes.append(
                f"{8 * self._extra_bytes / weights:.2f} bits a weight, packed in "
                f"{self._seconds:.1f} s; the copies come out of the KV cache, and may take "
                f"{text.size(self._bound)}"
            )
            if not self._served[0].weight.is_cuda:
                notes.append("on the CPU this checks the route; it is slower than the stock path")
        if overflowed := sum(layer.overflowed for layer in self._served):
            notes.append(f"{overflowed} layers are read unpacked since their last update")
        calls = {layer.name: layer.calls for layer in self._served}
        return RouteReport(calls, dict(self._declined), self._extra_bytes, tuple(notes))
