"""Compares a kernel's result with torch's. It looks for faults, and not at rounding."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.ops import packing
from kernel_routes.weights import round_trip

# Shares of the result's size. One rounding to BF16 moves a value by at most 2^-8 of it.
_MOST_ERROR = 2**-5
_MOST_ERROR_OF_A_VALUE = 2**-2


class SelfTest(NamedTuple):
    """`run(device, *arguments)` raises RouteError for a wrong result. Like layers share one."""

    run: Callable[..., None]
    arguments: tuple[Hashable, ...]


def failure(what: str, how: str) -> RouteError:
    return RouteError(f"The self-check failed for {what}: {how}.")


def require_close(what: str, ours: Tensor, stock: Tensor) -> None:
    """Raises RouteError unless floating-point values are close, and indices are equal."""
    if not ours.is_floating_point():
        if not torch.equal(ours.long(), stock.long()):
            raise failure(what, "it chose other indices than torch")
        return
    stock = stock.float()
    error = (ours.float() - stock).abs()
    share = float(error.norm() / stock.norm())
    # A row's own size, unless that is small: the few values of a narrow one may all be near zero.
    typical = stock.norm(dim=-1, keepdim=True) / stock.shape[-1] ** 0.5
    typical = typical.clamp(min=float(stock.norm()) / stock.numel() ** 0.5)
    if not share <= _MOST_ERROR:  # So that NaN fails.
        raise failure(what, f"its result is {share:.1%} off torch's")
    wrong = int((error > _MOST_ERROR_OF_A_VALUE * (typical + stock.abs())).sum())
    if wrong:
        raise failure(what, f"{wrong} of its values are far from torch's")


def stored(kind: type[StoredWeight], weight: Tensor, *, keep_original: bool) -> StoredWeight:
    """Stores the weight. Unless it is kept unpacked too, it must unpack to the same bits."""
    made = packing.store(kind, weight, keep_original=keep_original)
    if not (keep_original or round_trip.comes_back(made, weight)):
        raise failure(f"a weight of {' x '.join(map(str, weight.shape))}", round_trip.FAILURE)
    return made
