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
    # The data sheet's memory bandwidth, and its dense 16-bit rate with FP32 sums.
    terabytes_per_second: float | None = None
    teraflops: float | None = None

    @property
    def gpu(self) -> Gpu:
        example = tiles.architecture(self.arch).example
        return replace(example, arch=self.arch, multiprocessors=self.multiprocessors)


# A bare name means the first of its kind. The words after it tell the others apart.
CARDS = tuple(
    Card(*row)
    for row in (
        ("V100 32GB", 70, 80, 31.5, 0.9, 125),
        ("V100 16GB", 70, 80, 16, 0.9, 125),
        ("T4", 75, 40, 14.5, 0.32, 65),
        ("A100 80GB", 80, 108, 79, 2.04, 312),
        ("A100 40GB", 80, 108, 39.5, 1.56, 312),
        ("A800", 80, 108, 79, 2.04, 312),
        ("A30", 80, 56, 23.5, 0.93, 165),
        ("A10", 86, 72, 22, 0.6, 125),
        ("A10G", 86, 80, 22, 0.6, 70),
        ("A40", 86, 84, 44.5, 0.7, 150),
        ("A6000", 86, 84, 47.5, 0.77, 155),
        ("3090", 86, 82, 23.5, 0.94, 71),
        ("L4", 89, 58, 22, 0.3, 121),
        ("L40", 89, 142, 44.5, 0.86, 181),
        ("L40S", 89, 142, 44.5, 0.86, 362),
        ("4090", 89, 128, 23.5, 1.01, 165),
        ("6000 Ada", 89, 142, 47.5, 0.96, 364),
        ("H100", 90, 132, 79, 3.35, 989),
        ("H100 PCIe", 90, 114, 79, 2.0, 756),
        ("H100 NVL", 90, 132, 93, 3.9, 835),
        ("H800", 90, 132, 79, 3.35, 989),
        ("H800 PCIe", 90, 114, 79, 2.0, 756),
        ("H20", 90, 78, 95, 4.0, 148),
        ("H200", 90, 132, 140, 4.8, 989),
        ("GH200", 90, 132, 95, 4.0, 989),
        ("B200", 100, 148, 178.5, 7.7, 2250),
        ("GB200", 100, 152, 184, 8.0, 2500),
        ("B300", 103, 148, 267.5, 7.7, 2250),
        ("5090", 120, 170, 31.5, 1.79, 210),
        ("PRO 6000", 120, 188, 95, 1.79, 500),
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
