"""Times our kernels against the stock path, and keeps what was timed on a quiet device."""

import enum
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch

from kernel_routes import envs, packages
from kernel_routes.autotune import decision, tile_search, timer
from kernel_routes.autotune.decision import Round
from kernel_routes.cuda import bindings, cache, compiler
from kernel_routes.cuda.device import gpu

_MOST_ROUNDS = 4
_PACE_BYTES = {"cuda": 256 << 20, "cpu": 1 << 20}  # A GPU's must not fit in L2.


class Timings(NamedTuple):
    tokens: int
    copies: int
    calls: Mapping[str, timer.Call]  # As decision.py names them. Ours in order of preference.


@dataclass(frozen=True)
class Benchmark:
    """One shape of layer."""

    label: str
    all_timings: Callable[[torch.device], Iterable[Timings]]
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
    return Round(
        {int(tokens): timings for tokens, timings in entry["times"].items()}, entry["pace"]
    )


def keep(key: str, record: Record) -> bool:
    """Says whether a later start will find it."""
    if record.source is not Source.UNSTEADY and _read(key) != record.round:
        cache.write(key, json.dumps(asdict(record.round)).encode())
    return _read(key) == record.round


def _microseconds(timings: Timings, device: torch.device) -> dict[str, float]:
    if device.type == "cuda":
        return tile_search.microseconds(timings.calls, timings.copies, least_calls=1)
    return timer.time_on_host(timings.calls)


def _pace(device: torch.device) -> float:
    buffer = torch.zeros(_PACE_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    return _microseconds(Timings(0, 1, {"pace": lambda _: buffer.add_(1)}), device)["pace"]


def _measure(benchmark: Benchmark, device: torch.device) -> Record:
    all_timings, rounds = list(benchmark.all_timings(device)), list[Round]()
    for _ in range(_MOST_ROUNDS):
        times = {timings.tokens: _microseconds(timings, device) for timings in all_timings}
        rounds.append(Round(times, _pace(device)))
        torch.cuda.empty_cache()  # Each graph had a pool of its own.
        if len(rounds) > 1 and decision.agree(*rounds[-2:]):
            steady = decision.fastest(*rounds[-2:])
            if not decision.was_busy(steady, decision.fastest(*rounds).pace):
                return Record(benchmark.label, steady, Source.MEASURED)
    return Record(benchmark.label, decision.fastest(*rounds), Source.UNSTEADY)


def hold(benchmarks: Iterable[Benchmark], device: torch.device, setting: str) -> dict[str, Record]:
    """By the cache's key. It writes nothing, since the ranks have yet to agree."""
    records, paces = {}, [_pace(device)]
    for benchmark in benchmarks:
        key = _key(setting, benchmark.label)
        if (cached := _read(key)) and not decision.was_busy(cached, paces[0]):
            records[key] = Record(benchmark.label, cached, Source.CACHED)
        else:
            records[key] = _measure(benchmark, device)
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
