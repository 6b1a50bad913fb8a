"""Finds where a trainer and a server part, from the fingerprints that the server kept."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from kernel_routes import envs
from kernel_routes.errors import ConfigError
from kernel_routes.layers import fingerprints
from kernel_routes.transformers import towers
from kernel_routes.transformers.patching import require_patched


@dataclass(frozen=True)
class Difference:
    op: str  # Such as "model.layers.3.mlp.down_proj".
    position: int  # Of the first token whose result differs there.
    rank: int  # The server's.

    def __str__(self) -> str:
        return f"{self.op} is the first op to differ, at token {self.position} on rank {self.rank}"


class _Request:
    """One rank's record."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.ids: list[int] = []
        self.ranks = 1
        self.widths: dict[str, int] = {}
        self.found = defaultdict[str, dict[int, int]](dict)  # By point and position.
        positions: list[int] = []
        path = fingerprints.file_of(folder, rank)
        try:
            for line in map(json.loads, path.read_text().splitlines()):
                if fingerprints.HEAD in line:
                    self.found[fingerprints.HEAD][len(self.ids) - 1] = line[fingerprints.HEAD]
                    continue
                for name, (width, values) in line["points"].items():
                    self.widths[name] = width
                    self.found[name].update(enumerate(values, len(self.ids)))
                self.ids += line["ids"]
                positions += line["positions"]
                self.ranks = line["ranks"]
        except OSError as error:
            cure = f"Start the server with {envs.FINGERPRINTS.name}={folder}."
            raise ConfigError(f"Cannot read {path}: {error.strerror}. {cure}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{path} is not a server's fingerprints.") from error
        if not positions or positions != [*range(len(positions))]:
            raise ConfigError(
                f"{path} does not hold one whole request. Send one by itself, with a prompt that "
                "is not in the prefix cache."
            )

    def first_mismatch(self, name: str, rows: Tensor, rank: int) -> int | None:
        whole = rows.shape[1]
        width = self.widths.get(name, whole)
        # Other ranks may hold zeros in place of a whole row. KV heads may be repeated across them.
        if name not in self.found or (rank and width == whole):
            return None
        start = rank * (whole // width) // self.ranks * width
        positions, expected = zip(*self.found[name].items(), strict=True)
        ours = fingerprints.of_rows(rows[list(positions), start : start + width])
        for position, trainers, servers in zip(positions, ours, expected, strict=True):
            if trainers != servers:
                return int(position)
        return None


def first_difference(model: nn.Module, folder: str | os.PathLike[str]) -> Difference | None:
    """Runs the server's latest request, and names the first op whose result has other bits.

    `folder` is the server's KERNEL_ROUTES_FINGERPRINTS. None means that every op agrees.
    """
    inner = require_patched(model)
    requests = [_Request(Path(folder), 0)]
    requests += [_Request(Path(folder), rank) for rank in range(1, requests[0].ranks)]
    ids = requests[0].ids
    found: list[Difference] = []

    def compare(name: str, values: Tensor) -> None:
        if found:  # An earlier op differs already.
            return
        for rank, request in enumerate(requests):
            position = request.first_mismatch(name, values.reshape(len(ids), -1), rank)
            if position is not None:
                found.append(Difference(name, position, rank))

    stop = fingerprints.watch(towers.without_tower(inner), compare)
    try:
        with torch.no_grad():
            tokens = torch.tensor([ids], device=next(model.parameters()).device)
            compare(fingerprints.HEAD, model(input_ids=tokens).logits)
    finally:
        stop()
    return min(found, key=lambda each: each.position, default=None)
