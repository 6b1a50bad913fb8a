"""The table of rotary angles, which server and trainer both make from the model's config."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Settings = Mapping[str, Any]  # A layer's rope_parameters.


def _llama3(settings: Settings, frequencies: Tensor) -> Tensor:
    turns = frequencies * settings["original_max_position_embeddings"] / math.tau
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    slowed: Tensor = (high - turns) / (high - low)
    return slowed


def _yarn(settings: Settings, frequencies: Tensor) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        period = settings["original_max_position_embeddings"] / turns
        return len(frequencies) * math.log(period / math.tau, settings["rope_theta"])

    first = pair_that_makes(settings.get("beta_fast") or 32)
    last = pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    pairs = torch.arange(len(frequencies), device="cpu").double()
    return (pairs - first) / (last - first or 1e-3)


# For each pair of a head, how far its frequency is slowed by the factor: from 0 to 1, once clamped.
# It has a row for each of `matching.ROPE_TYPES`.
_SLOWED: dict[str, Callable[[Settings, Tensor], Tensor]] = {
    "default": lambda _, frequencies: torch.zeros_like(frequencies),
    "linear": lambda _, frequencies: torch.ones_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}


def _gain(settings: Settings) -> float:
    if settings["rope_type"] != "yarn":
        return 1.0
    if (given := settings.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(settings["factor"], 1))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    if above and below:
        return float((1 + above * growth) / (1 + below * growth))
    return 1 + growth


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    gain: float

    @classmethod
    def of(cls, settings: Settings, head: int) -> "Rotary":
        width = int(head * settings.get("partial_rotary_factor", 1))
        powers = [settings["rope_theta"] ** (-i / width) for i in range(0, width, 2)]
        plain = torch.tensor(powers, dtype=torch.float64, device="cpu")
        slowed = _SLOWED[settings["rope_type"]](settings, plain).clamp(0, 1)
        frequencies = plain * (1 - slowed + slowed / (settings.get("factor") or 1))
        return cls(tuple(frequencies.float().tolist()), _gain(settings))


@functools.lru_cache(maxsize=8)
def _cached_angles(settings: str, head: int) -> Rotary:
    return Rotary.of(json.loads(settings), head)


def angles_of(settings: Settings, head: int) -> Rotary:
    """`Rotary.of`, cheap enough for each layer of each pass."""
    return _cached_angles(json.dumps(settings), head)


@functools.lru_cache(maxsize=8)
def table(rotary: Rotary, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Works on the CPU in float64, so that two machines' last bits are lost in the rounding."""
    with torch.inference_mode(False), torch.device("cpu"):
        frequencies = torch.tensor(rotary.frequencies, dtype=torch.float64)
        angles = torch.arange(length)[:, None] * frequencies
        return (rotary.gain * torch.cat((angles.cos(), angles.sin()), dim=1)).to(dtype).to(device)
