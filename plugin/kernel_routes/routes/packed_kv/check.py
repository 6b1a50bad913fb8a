"""The contract and the benchmark of packed-kv."""

from collections.abc import Iterator, Sequence

import torch

from kernel_routes.autotune import stock_attention, timer
from kernel_routes.errors import ConfigError
from kernel_routes.formats.kv_cache import HEAD_SIZES, has_overflowed, slot_bytes
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.ops.kv_cache import copy_kv_pages, zero_kv_pages
from kernel_routes.routes.packed_kv.scratch_batch import (
    ScratchBatch,
    for_timing,
    holds,
    packed_copy,
)
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import same_bits

_PAGE_SIZE = 16
_MOST_ERROR = 2**-8  # The weights and the result are each rounded to BF16.
_SIZES = "head sizes 64, 128 and 256"
_QWEN3_8B = AttentionShape(query_heads=32, kv_heads=8, head_size=128, page_size=_PAGE_SIZE)
_LOADS = ((1, 1024), (1, 32768), (16, 1024), (16, 8192), (64, 1024), (64, 4096), (256, 2048))
_USUAL_LENGTH = 4096
# Two layers or more are held plain and packed, and torch's attention copies the plain ones twice.
_PEAK_OVER_PACKED_LAYER = 9


def _keeps_every_bit(head_size: int, device: torch.device) -> tuple[bool, bool]:
    """Whether it does as written, and whether it does in copies whose sources are then zeroed.

    In order, the patterns fit their slots. Shuffled, they make every slot overflow.
    """
    patterns = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16)
    generator = torch.Generator(device).manual_seed(0)
    shuffled = patterns[torch.randperm(len(patterns), generator=generator, device=device)]
    keys = torch.cat((patterns, shuffled)).view(-1, _PAGE_SIZE, 2, head_size)
    keys = torch.cat((keys, keys.flip(0)))  # The second half will be overwritten.
    values = keys.flip(3)
    pool = OverflowPool(head_size, keys.numel() // head_size, device)
    cache = packed_copy(keys, values, pool)
    as_written = holds(cache, keys, values)

    sources, destinations = torch.arange(len(keys), device=device).chunk(2)
    copy_kv_pages(cache, sources, destinations)
    zero_kv_pages(cache, sources)
    for plain in (keys, values):
        plain[destinations] = plain[sources]
        plain[sources] = 0
    overflowed = int(has_overflowed(cache.slots).sum())
    in_copies = holds(cache, keys, values) and pool.current_stats().entries_in_use == overflowed
    zero_kv_pages(cache, destinations)
    return as_written, in_copies and pool.current_stats().entries_in_use == 0


def _check_attention(device: torch.device) -> Iterator[Finding]:
    equals_plain = is_batch_invariant = True
    errors = []
    for head_size, window in zip(HEAD_SIZES, (None, None, 200), strict=True):
        shape = AttentionShape(8, 2, head_size, _PAGE_SIZE, window, max_query_length=2)
        batch = ScratchBatch(shape, (1, 90, 700), device, overflows=True)
        out = batch.attention(batch.packed)(0)
        equals_plain &= same_bits(out, batch.attention([batch.plain()])(0))
        alone = batch.attention(batch.packed, first_sequence=2)(0)
        is_batch_invariant &= same_bits(out[-len(alone) :], alone)
        exact = batch.exact()
        errors.append(((out - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max())
    error = float(torch.stack(errors).max())
    yield Finding("attention has equal bits on a packed and a plain cache", equals_plain, _SIZES)
    yield Finding("a query has the same bits in any batch", is_batch_invariant, _SIZES)
    yield Finding(
        "its error against float64 is within 2^-8",
        error <= _MOST_ERROR,
        f"at worst {error:.1e}",
        {"attention_error": error},
    )


def check(device: torch.device) -> Iterator[Finding]:
    as_written, in_copies = zip(*(_keeps_every_bit(n, device) for n in HEAD_SIZES), strict=True)
    yield Finding("every 16-bit pattern comes back, with overflow too", all(as_written), _SIZES)
    yield Finding("copied and zeroed pages lose no bit or pool entry", all(in_copies), _SIZES)
    yield from _check_attention(device)


def _time(requests: int, length: int) -> Timing:
    device = torch.device("cuda", torch.cuda.current_device())
    torch.cuda.empty_cache()
    layer_bytes = requests * length * _QWEN3_8B.kv_heads * slot_bytes(_QWEN3_8B.head_size)
    if _PEAK_OVER_PACKED_LAYER * layer_bytes > torch.cuda.mem_get_info()[0]:
        raise ConfigError(
            f"This GPU has too little free memory to time {requests} requests of {length} tokens. "
            "Choose smaller loads with --shapes REQUESTSxTOKENS."
        )
    step, ours = for_timing(_QWEN3_8B, requests, length, device)
    stock = stock_attention.installed(step)
    with_overlap, without_overlap = timer.time_all(stock | {"packed": ours}, len(step.keys), 4)
    fastest = min(stock, key=with_overlap.__getitem__)
    case = f"{length} cached tokens each"
    return Timing(case, requests, True, fastest, "packed", with_overlap, without_overlap)


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    """Decode attention with Qwen3-8B's heads. A shape is requests by the tokens of each."""
    loads = shapes or [(requests, _USUAL_LENGTH) for requests in token_counts] or _LOADS
    for requests, length in loads:
        yield _time(requests, length)
