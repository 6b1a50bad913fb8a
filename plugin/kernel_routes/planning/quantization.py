"""Which layers a checkpoint quantizes, and to how many bits a weight, scales included."""

import fnmatch
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

UNQUANTIZED = 16.0
Settings = Mapping[str, Any]

# A part of a format's name -> its bits. The first that matches counts.
_FORMATS = {
    "nvfp4|modelopt_fp4": 4 + 8 / 16,
    "fp4": 4 + 8 / 32,
    "mxfp8": 8 + 8 / 32,
    "int4|w4": 4 + 16 / 128,
    "fp8|float8|int8|w8": 8.0,
}
_EXEMPTIONS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "llm_int8_skip_modules",
)
_EXPERT_FORMATS = ("store_dtype", "expert_dtype", "routed_experts_quant_method")
_ONLY_EXPERTS = ("mxfp4", "experts_int8")


class _Patterns:
    """Layers as checkpoints list them: by a part of the path, by wildcards, or after `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._paths: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        wildcards = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(re.compile(pattern.removeprefix("re:")))
            elif "*" in pattern:
                wildcards += [fnmatch.translate(pattern), fnmatch.translate(f"{pattern}.*")]
            else:
                self._paths.add(pattern)
        if wildcards:
            self._expressions.append(re.compile("|".join(wildcards)))

    def match(self, name: str) -> bool:
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            if any(".".join(parts[start:end]) in self._paths for start in range(end)):
                return True
        return any(expression.match(name) for expression in self._expressions)


@dataclass(frozen=True)
class Quantization:
    method: str
    linear_bits: float  # Of the layers that no rule names.
    expert_bits: float
    rules: tuple[tuple[_Patterns, float], ...]  # The first that names a layer counts.

    def bits_of(self, names: Sequence[str], default: float) -> float:
        """`names` are those that the checkpoint may have for one layer."""
        for patterns, bits in self.rules:
            if any(patterns.match(name) for name in names):
                return bits
        return default


def format_bits(name: object) -> float:
    for pattern, bits in _FORMATS.items():
        if re.search(pattern, str(name).lower()):
            return bits
    raise ValueError(f"the width of {str(name)[:60]!r} is not known")


def _grouped_bits(bits: object, group: object, scale_bits: int = 16) -> float:
    if not isinstance(bits, int | float) or not 1 <= bits <= 32:
        raise ValueError(f"{bits!r} is no number of bits")
    if bits >= UNQUANTIZED:
        return UNQUANTIZED
    if isinstance(group, int) and group > 0:
        return bits + scale_bits / group
    return bits


def _config_group_bits(weights: Settings | None) -> float:
    """A group of compressed-tensors may quantize activations alone."""
    if not weights:
        return UNQUANTIZED
    scale_bits = 8 if weights.get("type") == "float" else 16
    return _grouped_bits(weights["num_bits"], weights.get("group_size"), scale_bits)


def _listed(settings: Settings, key: str) -> list[str]:
    names = settings.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} is not a list of names")
    return names


def _widths(method: str, settings: Settings) -> tuple[float, dict[str, float]]:
    """The bits of a linear layer, and those of the layers that have a width of their own."""
    if "quant_algo" in settings:  # ModelOpt's.
        if settings["quant_algo"] is None:  # Only the KV cache is quantized.
            return UNQUANTIZED, {}
        if str(settings["quant_algo"]).upper() != "MIXED_PRECISION":
            return format_bits(settings["quant_algo"]), {}
        layers = settings["quantized_layers"].items()
        return UNQUANTIZED, {name: format_bits(each["quant_algo"]) for name, each in layers}
    if method.replace("_", "-") == "compressed-tensors":
        targets: dict[str, float] = {}
        for group in (settings.get("config_groups") or {}).values():
            bits = _config_group_bits(group.get("weights"))
            targets |= dict.fromkeys(_listed(group, "targets"), bits)
        return targets.pop("Linear", UNQUANTIZED), targets
    if method == "bitsandbytes":
        if settings.get("load_in_8bit"):
            return 8, {}
        scale_bits = 8 if settings.get("bnb_4bit_use_double_quant") else 32
        return _grouped_bits(4, 64, scale_bits), {}
    if method == "quark":
        return format_bits(settings["global_quant_config"]["weight"]["dtype"]), {}
    if method == "torchao":
        return format_bits(json.dumps(settings["quant_type"])), {}
    if "bits" in settings or "w_bit" in settings:
        return _integer_widths(settings)
    return format_bits(method), {}


def _integer_widths(settings: Settings) -> tuple[float, dict[str, float]]:
    """As `_widths`, for GPTQ, AWQ, AutoRound and their kin."""

    def width(changes: Settings) -> float:
        merged = {**settings, **changes}
        group = merged.get("group_size", merged.get("q_group_size"))
        return _grouped_bits(merged.get("bits", merged.get("w_bit")), group)

    own = {name: width(each) for name, each in (settings.get("extra_config") or {}).items()}
    for pattern, changes in (settings.get("dynamic") or {}).items():
        expression = "re:" + pattern.removeprefix("-:").removeprefix("+:")
        own[expression] = UNQUANTIZED if pattern.startswith("-:") else width(changes)
    if settings.get("lm_head"):
        own["lm_head"] = width({})
    return width({}), own


def parse(settings: Settings) -> Quantization | None:
    """None if no weight is quantized. Settings of the wrong form raise Python's own errors."""
    method = str(settings.get("quant_method", "modelopt")).lower()
    linear_bits, own = _widths(method, settings)
    if linear_bits == UNQUANTIZED and not own:
        return None
    expert_formats = [settings[key] for key in _EXPERT_FORMATS if settings.get(key)]
    expert_bits = format_bits(expert_formats[0]) if expert_formats else linear_bits
    if method in _ONLY_EXPERTS:
        linear_bits = UNQUANTIZED
    elif method == "w4afp8":  # The name is that of its experts' format.
        linear_bits = 8
    by_width = defaultdict[float, list[str]](list)
    by_width[UNQUANTIZED] = [name for key in _EXEMPTIONS for name in _listed(settings, key)]
    for name, bits in own.items():
        by_width[bits].append(name)
    rules = tuple((_Patterns(names), bits) for bits, names in by_width.items() if names)
    return Quantization(method, linear_bits, expert_bits, rules)
