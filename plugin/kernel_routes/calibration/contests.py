"""Times our kernels against the stock path, and keeps what was timed on a quiet device."""

import enum
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch

from kernel_routes import envs, packages
from kernel_routes.calibration import decision, tile_search
from kernel_routes.calibration.decision import Round
from kernel_routes.cuda import bindings, cache, compiler
from kernel_routes.cuda.device import gpu
from kernel_routes.validate import timing

_MOST_ROUNDS = 4
_PACE_BYTES = {"cuda": 256 << 20, "cpu": 1 << 20}  # A GPU's must not fit in L2.


class Heat(NamedTuple):
    tokens: int
    copies: int
    calls: Mapping[str, timing.Call]  # As decision.py names them. Ours in order of preference.


@dataclass(frozen=True)
class Contest:
    """One shape of layer."""

    label: str
    heats: Callable[[torch.device], Iterable[Heat]]
    use_tiles: Callable[[torch.device, Mapping[int, str]], None] | None = None  # By tokens.


class Source(enum.IntEnum):
    """The best first."""

    CACHED, MEASURED, UNSTEADY = range(3)


@dataclass(frozen=True)
class Record:
    label: str
    round: Round
    source: Source


def describe(device: torch.device, engine: str) -> str:
    """What timings hold for."""
    parts = [f"{name} {packages.version(name)}" for name in (engine, "torch")]
    if device.type != "cuda":
        return ", ".join([device.type, *parts])
    own, nvrtc = gpu(device.index), ".".join(map(str, compiler.nvrtc_version()))
    card = f"sm_{own.arch}, {own.multiprocessors} SMs, {own.shared_bytes >> 10} KiB shared"
    driver = bindings.checked(bindings.load("driver").cuDriverGetVersion())
    name = torch.cuda.get_device_name(device)
    return ", ".join([f"{name} ({card})", *parts, f"NVRTC {nvrtc}", f"CUDA driver {driver}"])


def _key(setting: str, label: str) -> str:
    identity = repr((setting, label, packages.own_digest(), envs.TILE.text()))
    return f"calibration-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def _read(key: str) -> Round | None:
    """The key names this source code, so an entry whose checksum holds has this form."""
    if (payload := cache.read(key)) is None:
        return None
    entry = json.loads(payload)
    return Round({int(tokens): heat for tokens, heat in entry["times"].items()}, entry["pace"])


def keep(key: str, record: Record) -> bool:
    """Says whether a later start will find it."""
    if record.source is not Source.UNSTEADY and _read(key) != record.round:
        cache.write(key, json.dumps(asdict(record.round)).encode())
    return _read(key) == record.round


def _microseconds(heat: Heat, device: torch.device) -> dict[str, float]:
    if device.type == "cuda":
        return tile_search.microseconds(heat.calls, heat.copies, least_calls=1)
    return timing.time_on_host(heat.calls)


def _pace(device: torch.device) -> float:
    buffer = torch.zeros(_PACE_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    return _microseconds(Heat(0, 1, {"pace": lambda _: buffer.add_(1)}), device)["pace"]


def _measure(contest: Contest, device: torch.device) -> Record:
    heats, rounds = list(contest.heats(device)), list[Round]()
    for _ in range(_MOST_ROUNDS):
        times = {heat.tokens: _microseconds(heat, device) for heat in heats}
        rounds.append(Round(times, _pace(device)))
        torch.cuda.empty_cache()  # Each graph had a pool of its own.
        if len(rounds) > 1 and decision.agree(*rounds[-2:]):
            steady = decision.fastest(*rounds[-2:])
            if not decision.was_busy(steady, decision.fastest(*rounds).pace):
                return Record(contest.label, steady, Source.MEASURED)
    return Record(contest.label, decision.fastest(*rounds), Source.UNSTEADY)


def hold(contests: Iterable[Contest], device: torch.device, setting: str) -> dict[str, Record]:
    """By the cache's key. It writes nothing, since the ranks have yet to agree."""
    records, paces = {}, [_pace(device)]
    for contest in contests:
        key = _key(setting, contest.label)
        if (cached := _read(key)) and not decision.was_busy(cached, paces[0]):
            records[key] = Record(contest.label, cached, Source.CACHED)
        else:
            records[key] = _measure(contest, device)
            paces.append(records[key].round.pace)
    for key, record in records.items():  # A load may have come or gone between two shapes.
        if record.source is Source.MEASURED and decision.was_busy(record.round, min(paces)):
            records[key] = replace(record, source=Source.UNSTEADY)
    return records


def agreed(by_rank: Iterable[Mapping[str, Record]]) -> dict[str, Record]:
    """One record for each key, which all ranks use and keep. The lowest rank wins a tie."""
    records: dict[str, Record] = {}
    for own in by_rank:
        for key, record in own.items():
            if key not in records or record.source < records[key].source:
                records[key] = record
    return records
