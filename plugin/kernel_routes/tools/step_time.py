"""The GPU's time for one decode step, from the bytes that it reads and the products that it sums.

The constants fit the times of a Qwen3-8B layer on an H100, at 1 to 256 requests.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from kernel_routes.gpus import Card
from kernel_routes.planning.caches import LayerCache
from kernel_routes.planning.layers import Kind, Layer

_BANDWIDTH_SHARE = 0.9  # Of the data sheet's figure, as is the next.
_COMPUTE_SHARE = 0.6
# Microseconds beside the reading: a kernel's start and end, and the small kernels that go with it.
_GEMM_LATENCY = 8.0
_OVERLAPPED_GEMM_LATENCY = 2.5
_ATTENTION_LATENCY = 9.0
_PACKED_ATTENTION_LATENCY = 6.0
_FIRST_FP8_ARCH = 89
_GEMMS = (Kind.LINEAR, Kind.ROUTER, Kind.HEAD, Kind.EXPERTS)


@dataclass(frozen=True)
class Load:
    requests: int
    context: int  # The tokens that each has in the cache.


class StepTimer:
    """All times are in microseconds."""

    def __init__(self, card: Card, load: Load) -> None:
        assert card.terabytes_per_second is not None
        assert card.teraflops is not None
        self._load = load
        self._bytes_per_microsecond = 1e6 * _BANDWIDTH_SHARE * card.terabytes_per_second
        self._peak_flops_per_microsecond = 1e6 * card.teraflops
        self._has_fp8 = card.arch >= _FIRST_FP8_ARCH

    def weights(
        self, layers: Iterable[Layer], packed_bytes: Mapping[str, int], *, overlaps: bool
    ) -> float:
        total = 0.0
        for layer in layers:
            if layer.kind in _GEMMS:
                total += self._gemm(layer, packed_bytes.get(layer.name), overlaps)
            else:
                total += layer.read_share * layer.nbytes / self._bytes_per_microsecond
        return total

    def attention(self, caches: Iterable[LayerCache], packed: Collection[str]) -> float:
        total = 0.0
        for cache in caches:
            nbytes = self._load.requests * cache.moved_bytes(self._load.context)
            total += nbytes / self._bytes_per_microsecond
            total += _PACKED_ATTENTION_LATENCY if cache.name in packed else _ATTENTION_LATENCY
        return total

    def _gemm(self, layer: Layer, packed_bytes: int | None, overlaps: bool) -> float:
        requests = self._load.requests
        share = 1 - (1 - layer.read_share) ** requests  # Experts are read if any token picks them.
        reading = share * (packed_bytes or layer.nbytes) / self._bytes_per_microsecond
        flops = 2 * requests * layer.read_share * layer.weights
        multiplying = flops / self._peak_flops_per_microsecond
        if self._has_fp8 and 8 <= layer.bits < 16:
            multiplying /= 2
        launches = len(layer.shapes)
        compute_bound = multiplying / _COMPUTE_SHARE + launches * _GEMM_LATENCY
        if packed_bytes is None:
            return max(reading + launches * _GEMM_LATENCY, compute_bound)
        # Unpacking leaves no idle time in which to hide the products.
        latency = _OVERLAPPED_GEMM_LATENCY if overlaps else _GEMM_LATENCY
        return max(reading + multiplying + launches * latency, compute_bound)
