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


class Case(NamedTuple):
    """The kernels to time against each other at one batch size."""

    tokens: int
    copies: int  # Of the weights, which the calls rotate through.
    calls: Mapping[str, timer.Call]  # Named as in decision.py, with ours in order of preference.


@dataclass(frozen=True)
class Benchmark:
    """One shape of layer."""

    label: str
    cases: Callable[[torch.device], Iterable[Case]]
    use_tiles: Callable[[torch.device, Mapping[int, str]], None] | None = None  # By tokens.


class Source(enum.IntEnum):
    """Where a record came from. When ranks differ, the lowest value wins."""

    CACHED = 0
    MEASURED = 1
    UNSTEADY = 2


@dataclass(frozen=True)
class Record:
    label: str
    round: Round
    source: Source


def describe(device: torch.device, engine: str) -> str:
    """The hardware and the versions that timings are valid for."""
    parts = [f"{name} {packages.version(name)}" for name in (engine, "torch")]
    if device.type != "cuda":
        return ", ".join([device.type, *parts])
    own = gpu(device.index)
    nvrtc = ".".join(map(str, compiler.nvrtc_version()))
    card = f"sm_{own.arch}, {own.multiprocessors} SMs, {own.shared_bytes >> 10} KiB shared"
    driver = bindings.checked(bindings.load("driver").cuDriverGetVersion())
    name = torch.cuda.get_device_name(device)
    return ", ".join([f"{name} ({card})", *parts, f"NVRTC {nvrtc}", f"CUDA driver {driver}"])


def _key(setting: str, label: str) -> str:
    identity = repr((setting, label, packages.own_digest(), envs.TILE.text()))
    return f"calibration-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def _read(key: str) -> Round | None:
    """The key includes a digest of this source code, so an intact entry has today's layout."""
    payload = cache.read(key)
    if payload is None:
        return None
    entry = json.loads(payload)
    times = {int(tokens): timings for tokens, timings in entry["times"].items()}
    return Round(times, entry["pace"])


def save(key: str, record: Record) -> bool:
    """Caches a steady record. Returns whether a later start will find it."""
    if record.source is not Source.UNSTEADY and _read(key) != record.round:
        cache.write(key, json.dumps(asdict(record.round)).encode())
    return _read(key) == record.round


def _microseconds(case: Case, device: torch.device) -> dict[str, float]:
    if device.type == "cuda":
        return tile_search.microseconds(case.calls, case.copies, least_calls=1)
    return timer.time_on_host(case.calls)


def _pace(device: torch.device) -> float:
    """The time of a fixed piece of work, which shows whether anything else uses the device."""
    buffer = torch.zeros(_PACE_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    return _microseconds(Case(0, 1, {"pace": lambda _: buffer.add_(1)}), device)["pace"]


def _measure(benchmark: Benchmark, device: torch.device) -> Record:
    """Repeats the timings until two rounds in a row agree."""
    cases = list(benchmark.cases(device))
    rounds: list[Round] = []
    for _ in range(_MOST_ROUNDS):
        times = {case.tokens: _microseconds(case, device) for case in cases}
        rounds.append(Round(times, _pace(device)))
        torch.cuda.empty_cache()  # Each graph had a pool of its own.
        if len(rounds) > 1 and decision.agree(*rounds[-2:]):
            steady = decision.fastest(*rounds[-2:])
            if not decision.was_busy(steady, decision.fastest(*rounds).pace):
                return Record(benchmark.label, steady, Source.MEASURED)
    return Record(benchmark.label, decision.fastest(*rounds), Source.UNSTEADY)


def run_all(
    benchmarks: Iterable[Benchmark], device: torch.device, setting: str
) -> dict[str, Record]:
    """Records by cache key, cached or new. Nothing is saved until the ranks have agreed."""
    records = {}
    paces = [_pace(device)]
    for benchmark in benchmarks:
        key = _key(setting, benchmark.label)
        cached = _read(key)
        if cached and not decision.was_busy(cached, paces[0]):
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
