"""Whole steps as the engines' backends run them: decode, chunks and prefix hits in one batch."""

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.errors import RouteError
from kernel_routes.layers.attention import paged, prefill, self_tests
from kernel_routes.layers.attention.batch import Batch
from kernel_routes.layers.attention.paged import PagedAttention
from kernel_routes.layers.attention.prefill import Softmax
from kernel_routes.layers.attention.shape import AttentionShape
from support import kv_caches
from support.tensors import gaussian, relative_error

KV_HEADS, GROUP, HEAD_SIZE = 3, 8, 64
# A query length and a length. With this group, the decode kernel takes up to 8 query tokens.
SORTED = [(1, 70), (1, 1), (3, 40), (7, 33), (9, 9), (20, 20), (21, 90), (30, 31)]
ANY_ORDER = [(20, 20), (1, 70), (21, 90), (1, 5), (7, 33), (9, 9), (1, 12), (0, 0)]


def run_step(shapes, softmax, *, packed=True, slack=0, shares_cache=False, short_step=0):
    sequences = kv_caches.random_sequences(shapes, KV_HEADS, GROUP, HEAD_SIZE, "cpu")
    held = kv_caches.Batch(sequences, packed=packed)
    attention = PagedAttention(torch.device("cpu"), len(shapes), 96, is_packed=packed)
    shape = AttentionShape(KV_HEADS * GROUP, KV_HEADS, HEAD_SIZE, 16, softmax.window, 3)
    layer = attention.add_layer("only", shape, softmax, prefill.in_decode_order, lambda: held.cache)
    attention.short_step_tokens = short_step
    attention.scratch.fill_(torch.nan)
    host = held.query_starts.tolist(), [length + slack for _, length in shapes]
    longest = max(held.query_lengths)
    step = layer.planner.plan(
        Batch(held.query_starts, held.lengths, held.block_table, longest, *host)
    )
    keys = torch.cat([each.keys[len(each.keys) - len(each.q) :] for each in sequences])
    values = torch.cat([each.values[len(each.keys) - len(each.q) :] for each in sequences])
    new = (None, None) if shares_cache else (keys, values)
    out = torch.full_like(held.q, torch.nan)
    layer.attend(held.cache, step, held.q, *new, out)
    exact = torch.cat([each.exact(**softmax._asdict()) for each in sequences if len(each.q)])
    assert relative_error(out, exact) < 2.6e-3
    assert ((out - exact).norm(dim=2) / exact.norm(dim=2)).max() < 5e-3
    return step


PLAIN = Softmax(0.125, None, 0.0, None)
EVERYTHING = Softmax(0.2, 24, 5.0, gaussian(KV_HEADS * GROUP, scale=2, seed=5))


@pytest.mark.parametrize("softmax", [PLAIN, EVERYTHING])
@pytest.mark.parametrize("packed", [True, False])
def test_each_class_of_query_takes_its_own_kernel(softmax, packed):
    step = run_step(SORTED, softmax, packed=packed)
    assert [len(run.lengths) for run in step.decode_runs] == [2, 1, 1]
    assert [len(piece.lengths) for piece in step.pieces] == [4]


@pytest.mark.parametrize("softmax", [PLAIN, EVERYTHING])
def test_sequences_may_come_in_any_order_with_padding_and_upper_bounds(softmax):
    step = run_step(ANY_ORDER, softmax, slack=3)
    assert [len(piece.lengths) for piece in step.pieces] == [1, 2, 2]


@pytest.mark.parametrize("softmax", [PLAIN, EVERYTHING])
def test_a_small_scratch_takes_few_sequences_or_heads_at_a_time(softmax, monkeypatch):
    monkeypatch.setattr(prefill, "_USUAL_SCRATCH_VALUES", 1)  # It then holds 32 tokens' heads.
    step = run_step(SORTED, softmax)
    assert [piece.has_prefix for piece in step.pieces] == [False, True, True]
    assert step.pieces[1].key_count > 32


@pytest.mark.parametrize("softmax", [PLAIN, EVERYTHING])
def test_a_short_step_is_read_in_place_unless_its_prefixes_are_long(softmax, monkeypatch):
    tokens = sum(query_length for query_length, _ in SORTED)
    step = run_step(SORTED, softmax, short_step=tokens)
    assert [len(run.lengths) for run in step.decode_runs] == [5, 2, 1]
    assert step.pieces == []
    assert run_step(SORTED, softmax, short_step=tokens - 1).pieces
    monkeypatch.setattr(paged, "_SHORT_STEP_MULTIPLICATIONS", 10**6)
    assert run_step(SORTED, softmax, short_step=tokens).pieces


def test_more_short_queries_than_their_schedule_holds_take_the_dense_kernel(monkeypatch):
    monkeypatch.setattr(paged, "_SHORT_STEP_TOKENS", 8)
    assert run_step([(5, 20)] * 8, PLAIN).pieces == []
    assert run_step([(5, 20)] * 9, PLAIN).decode_runs == []


def test_a_write_in_a_graphs_break_reserves_no_overflow_again(monkeypatch):
    attention = PagedAttention(torch.device("cpu"), 1, 16, is_packed=True)
    shape = AttentionShape(KV_HEADS, KV_HEADS, HEAD_SIZE, 16)
    layers = [
        attention.add_layer(name, shape, PLAIN, prefill.in_decode_order, lambda: None)
        for name in "ab"
    ]
    reserved = []
    monkeypatch.setattr(attention.pools[HEAD_SIZE], "reserve", reserved.append)
    keys = gaussian(5, KV_HEADS, HEAD_SIZE)
    operands = attention.one_page(shape), keys, keys, torch.arange(5)
    with attention.replaying(5):
        layers[0].write(*operands)
    layers[1].write(*operands)
    assert reserved == [2 * 5 * KV_HEADS, 5 * KV_HEADS]


def test_decodes_at_the_end_of_a_batch_keep_their_kernel_after_a_prefill_of_one_token():
    step = run_step([(1, 33), (20, 20), (1, 70), (1, 5), (1, 12)], PLAIN)
    assert [len(run.lengths) for run in step.decode_runs] == [3]


def test_an_upper_bound_may_pass_the_longest_context(monkeypatch):
    monkeypatch.setattr(prefill, "_USUAL_SCRATCH_VALUES", 1)
    (piece,) = run_step([(20, 96)], PLAIN, slack=3).pieces
    assert piece.key_count == 96


def test_a_layer_that_shares_a_cache_reads_even_a_first_chunk_from_it():
    step = run_step([(20, 20), (12, 12)], PLAIN, shares_cache=True)
    assert [piece.has_prefix for piece in step.pieces] == [False]


def test_the_self_test_finds_a_decode_kernel_with_other_bits(device, monkeypatch):
    arguments = torch.device(device), AttentionShape(8, 2, 64, 16, window=100), torch.float16
    self_tests.one_order(*arguments)
    decode = self_tests.paged_attention
    monkeypatch.setattr(self_tests, "paged_attention", lambda *args: decode(*args, scale=0.1251))
    with pytest.raises(RouteError, match="decode and prefill gave other bits"):
        self_tests.one_order(*arguments)
