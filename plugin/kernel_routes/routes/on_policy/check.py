"""The contract and the benchmark of on-policy's own ops. The routes that it needs have theirs."""

from collections.abc import Iterator, Sequence

import torch

from kernel_routes.autotune import timer
from kernel_routes.errors import RouteError
from kernel_routes.formats.kv_cache import HEAD_SIZES
from kernel_routes.layers.attention import rotary, self_tests
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.ops.log_softmax import log_softmax
from kernel_routes.ops.rope import rope
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import gaussian, same_bits

_QWEN3_VOCABULARY = 151936


def _check_attention(device: torch.device, head_size: int) -> Finding:
    claim = f"at head size {head_size}, attention is close to torch's, and decode equals prefill"
    try:
        self_tests.one_order(device, AttentionShape(4, 1, head_size, page_size=16), torch.bfloat16)
    except RouteError as error:
        return Finding(claim, False, str(error))
    return Finding(claim, True)


def check(device: torch.device) -> Iterator[Finding]:
    logits = gaussian(9, 5003, 4, device)
    whole = log_softmax(logits)
    is_same = all(same_bits(log_softmax(logits[i:].float()), whole[i:]) for i in (0, 3, 8))
    yield Finding("a log-probability has the same bits in any batch", is_same)
    error = float((whole - logits.double().log_softmax(1)).abs().max())
    yield Finding("it is within 1e-5 of float64's", error < 1e-5, f"at worst {error:.1e}")

    angles = rotary.Rotary(tuple(0.5**i for i in range(16)), 1.0)
    q, k = gaussian(9, 160, 1, device).split([128, 32], dim=1)
    positions = torch.arange(9, device=device) * 7
    table = rotary.table(angles, 64, q.dtype, device)
    found = torch.cat(rope(q, k, positions, table), dim=1).view(9, 5, 2, 16)
    heads = torch.cat((q, k), dim=1).double().view(found.shape)
    cosines, sines = table[positions, None].double().chunk(2, dim=2)
    turned = torch.complex(*heads.unbind(2)) * torch.complex(cosines, sines)
    exact = torch.stack((turned.real, turned.imag), dim=2).float().to(q.dtype)
    yield Finding("RoPE is the exact product with its table, rounded", same_bits(found, exact))

    for head_size in HEAD_SIZES:
        yield _check_attention(device, head_size)


def _bench_log_softmax(tokens: int, columns: int) -> Timing:
    logits = gaussian(tokens, columns, 4, torch.device("cuda"))
    ids = logits.argmax(1, keepdim=True)
    calls: dict[str, timer.Call] = {
        "torch": lambda _: logits.log_softmax(1, dtype=torch.float32).gather(1, ids),
        "fixed order": lambda _: log_softmax(logits, ids),
    }
    times = timer.time_all(calls, 2)
    return Timing(f"log-softmax of {columns}", tokens, True, "torch", "fixed order", *times)


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    """Each shape is that of an LM head."""
    vocabularies = [rows for rows, _ in shapes] or [_QWEN3_VOCABULARY]
    for vocabulary in vocabularies:
        for tokens in token_counts or (1, 16, 64):
            yield _bench_log_softmax(tokens, vocabulary)
