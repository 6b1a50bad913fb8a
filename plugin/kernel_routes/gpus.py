"""GPUs by the names that people use."""

import re
from dataclasses import dataclass, replace

from kernel_routes import text, tiles
from kernel_routes.tiles import Gpu


@dataclass(frozen=True)
class Card:
    name: str
    arch: int
    multiprocessors: int
    memory_gib: float | None  # About what CUDA sees. None for a bare architecture.

    @property
    def gpu(self) -> Gpu:
        example = tiles.architecture(self.arch).example
        return replace(example, arch=self.arch, multiprocessors=self.multiprocessors)


# A bare name means the first of its kind. The words after it tell the others apart.
CARDS = tuple(
    Card(*row)
    for row in (
        ("V100 32GB", 70, 80, 31.5),
        ("V100 16GB", 70, 80, 16),
        ("T4", 75, 40, 14.5),
        ("A100 80GB", 80, 108, 79),
        ("A100 40GB", 80, 108, 39.5),
        ("A800", 80, 108, 79),
        ("A30", 80, 56, 23.5),
        ("A10", 86, 72, 22),
        ("A10G", 86, 80, 22),
        ("A40", 86, 84, 44.5),
        ("A6000", 86, 84, 47.5),
        ("3090", 86, 82, 23.5),
        ("L4", 89, 58, 22),
        ("L40", 89, 142, 44.5),
        ("L40S", 89, 142, 44.5),
        ("4090", 89, 128, 23.5),
        ("6000 Ada", 89, 142, 47.5),
        ("H100", 90, 132, 79),
        ("H100 PCIe", 90, 114, 79),
        ("H100 NVL", 90, 132, 93),
        ("H800", 90, 132, 79),
        ("H800 PCIe", 90, 114, 79),
        ("H20", 90, 78, 95),
        ("H200", 90, 132, 140),
        ("GH200", 90, 132, 95),
        ("B200", 100, 148, 178.5),
        ("GB200", 100, 152, 184),
        ("B300", 103, 148, 267.5),
        ("5090", 120, 170, 31.5),
        ("PRO 6000", 120, 188, 95),
    )
)
_BRANDS = r"nvidia|geforce|tesla|rtx"


def _words(name: str) -> list[str]:
    unbranded = re.sub(_BRANDS, " ", name.lower())
    normalized = re.sub(r"(\d\d)\s*gi?b?\b", _size_or_name, unbranded)
    return re.findall(r"[a-z\d]+", normalized)


def _size_or_name(match: re.Match[str]) -> str:
    return match[0] if match[1] == "10" else f"{match[1]}gb"  # The A10G is no size.


def find(name: str) -> Card:
    """Takes what nvidia-smi prints too. Raises ValueError."""
    words = _words(name)
    same_model = [card for card in CARDS if _words(card.name)[0] in words]
    full_matches = [card for card in same_model if set(_words(card.name)) <= set(words)]
    if full_matches:
        return max(full_matches, key=lambda card: len(card.name))
    if same_model and same_model[0].name.endswith("GB"):
        return same_model[0]
    hint = text.suggestion(name.upper(), [card.name for card in CARDS])
    raise ValueError(f"no GPU is known as {name!r}. {hint}")
