"""`bench --tune`: the tiles to use on this GPU."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernel_routes import envs, text

if TYPE_CHECKING:
    from kernel_routes.tools.tuning import Tuned


def summarize(results: Sequence["Tuned"]) -> str:
    rows: list[Sequence[object]] = [("kernel", "tokens", "table", "best", "tile", "tried", "bits")]
    for found in results:
        times = (f"{time:.1f}" for time in (found.table, found.candidates[found.best]))
        bits = f"DIFFER for {', '.join(found.differing)}" if found.differing else "agree"
        rows.append((found.kernel, found.tokens, *times, found.best, len(found.candidates), bits))
    if any(found.differing for found in results):
        verdict = "A tile must never change a bit. Force none, and please report this."
    elif settings := [found.setting for found in results if found.setting]:
        verdict = f"{envs.TILE.name}={','.join(settings)}"
    else:
        verdict = f"The table's tiles are as fast as any: leave {envs.TILE.name} unset."
    return f"{text.table(rows)}\n\n{verdict}"


def run(token_counts: Sequence[int], json_file: Path | None) -> int:
    from tqdm import tqdm

    from kernel_routes.tools import tuning

    results = list(tqdm(tuning.tune_all(token_counts), desc="tuning", disable=None))
    print(f"Microseconds, the mean of the times with and without PDL overlap\n{summarize(results)}")
    if json_file:
        json_file.write_text(json.dumps([*map(dataclasses.asdict, results)], indent=2) + "\n")
    return int(any(found.differing for found in results))
