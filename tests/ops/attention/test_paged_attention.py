"""Paged attention: on the CPU, through the emulator and on a GPU."""

import dataclasses
import random

import pytest

torch = pytest.importorskip("torch")

from kernel_routes import tiles
from kernel_routes.cuda import device as devices
from kernel_routes.errors import RouteError
from kernel_routes.formats.kv_cache import HEAD_SIZES, PlainKVCache
from kernel_routes.kernels.attention import paged_attention as launchers
from kernel_routes.ops.kv_cache import write_kv_cache
from kernel_routes.ops.paged_attention import paged_attention
from support import gpus, graphs
from support.kv_caches import Batch, Sequence, random_sequences
from support.tensors import assert_same_bits, gaussian, relative_error


def assert_close_to_float64(out, sequences, **options):
    """Rounding the result alone gives 1.7e-3. No single row may be far off either."""
    exact = torch.cat([each.exact(**options) for each in sequences])
    assert relative_error(out, exact) < 2.6e-3
    assert ((out - exact).norm(dim=2) / exact.norm(dim=2)).max() < 5e-3


def use_multiprocessors(monkeypatch, where, count):
    """It decides how many blocks share a batch. The CPU path has none."""
    if devices.index_of(torch.empty(0, device=where)) is not None:
        gpus.pretend(monkeypatch, dataclasses.replace(devices.gpu(0), multiprocessors=count))


# A head size, a group, and the most query tokens: one case for each shape of block.
SHAPES = [(64, 7, 1), (128, 4, 2), (128, 5, 9), (256, 3, 4)]
SHAPES += [
    pytest.param(*shape, marks=pytest.mark.full)
    for shape in [(64, 4, 4), (64, 40, 1), (128, 16, 1), (256, 1, 1), (256, 8, 4)]
]


@pytest.mark.parametrize(("head_size", "group", "query_length"), SHAPES)
def test_mixed_lengths_match_float64_with_the_same_bits_packed_or_plain(
    where, head_size, group, query_length
):
    shapes = [(query_length, 300), (1, 1), (1, 64), (query_length, query_length), (1, 129)]
    sequences = random_sequences(shapes, 2, group, head_size, where)
    batch = Batch(sequences)
    assert (
        batch.cache.pool.current_stats().entries_in_use > batch.cache.pool.entries.device_capacity
    )
    out = batch.attend()
    assert_close_to_float64(out, sequences)
    assert_same_bits(Batch(sequences, packed=False).attend(), out)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 150},
        {"softcap": 3.0, "scale": 0.2},
        {"sinks": torch.float32},
        {"sinks": torch.bfloat16, "window": 128, "softcap": 50.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_windows_soft_caps_and_sinks_match_float64(where, options):
    if "sinks" in options:
        sinks = gaussian(8, scale=4, dtype=options["sinks"], device=where)
        options = options | {"sinks": sinks}
    sequences = random_sequences([(2, 406), (1, 3), (2, 129)], 2, 4, 128, where)
    assert_close_to_float64(Batch(sequences).attend(**options), sequences, **options)


@pytest.mark.parametrize("window", [None, 1100])
def test_bits_do_not_depend_on_the_batch_or_the_split(where, monkeypatch, window):
    """The longest sequence has spans of two lengths."""
    sequences = random_sequences([(1, 70), (2, 1537), (1, 260)], 1, 4, 128, where)
    options = {"window": window, "sinks": gaussian(4, device=where)}
    alone = torch.cat([Batch([each]).attend(**options) for each in sequences])
    assert_close_to_float64(alone, sequences, **options)
    batch = Batch(sequences)
    for multiprocessors in (1, 3, 5):
        use_multiprocessors(monkeypatch, where, multiprocessors)
        assert_same_bits(batch.attend(**options), alone)


def test_too_little_scratch_means_fewer_cuts_and_the_same_bits(where, monkeypatch):
    sequences = random_sequences([(1, 1537), (1, 900)], 1, 4, 128, where)
    batch = Batch(sequences)
    use_multiprocessors(monkeypatch, where, 5)
    out = batch.attend()
    for partials_per_block in (0, 1, 2):
        limit = 5 * partials_per_block * 4 * (128 + 8) * 4
        monkeypatch.setattr(launchers, "MAX_SCRATCH_BYTES", limit)
        schedule = batch.schedule()
        assert schedule.backend.nbytes < limit + 1024
        assert_same_bits(batch.attend(schedule=schedule), out)


@pytest.mark.parametrize("layout", ["page-major", "token-major"])
def test_bulk_copies_give_the_same_bits(monkeypatch, layout):
    """Hopper's, in the emulator. Runs of slots end at pages, at the window and at the last key."""
    gpus.emulate(monkeypatch)
    batch = Batch(
        random_sequences([(2, 400), (1, 37)], 2, 4, 128, "cpu"), page_size=48, layout=layout
    )
    gpus.pretend(monkeypatch, dataclasses.replace(tiles.TABLE[90].example, multiprocessors=2))
    out = batch.attend(window=330)
    gpus.pretend(monkeypatch, tiles.TABLE[86].example)
    assert_same_bits(batch.attend(window=330), out)


def test_a_plain_cache_may_be_fp16(where):
    """Rounding the result alone gives 2.1e-4."""
    sequences = random_sequences([(2, 300), (1, 37)], 1, 4, 128, where)
    sequences = [Sequence(x.q.half(), x.keys.half(), x.values.half()) for x in sequences]
    out = Batch(sequences, packed=False).attend()
    assert relative_error(out, torch.cat([each.exact() for each in sequences])) < 3.3e-4


def test_bits_do_not_depend_on_the_pages_or_the_other_heads(where):
    sequences = random_sequences([(2, 200), (1, 37)], 2, 4, 128, where)
    out = Batch(sequences).attend(window=90)
    for page_size, layout in [(1, "token-major"), (5, "page-major"), (48, "head-major")]:
        for packed in (True, False):
            batch = Batch(sequences, packed=packed, page_size=page_size, layout=layout)
            assert_same_bits(batch.attend(window=90), out)
    one_rank = [Sequence(x.q[:, 6:], x.keys[:, 1:], x.values[:, 1:]) for x in sequences]
    assert_same_bits(Batch(one_rank).attend(window=90), out[:, 6:])


@pytest.mark.parametrize("window", [None, 127])
def test_draft_tokens_get_the_bits_of_decoding_them_one_by_one(where, window):
    """They cross a span's end, and their windows cross a span's start."""
    (chunk,) = random_sequences([(9, 260)], 1, 5, 128, where)
    steps = [
        Sequence(chunk.q[i : i + 1], chunk.keys[: 252 + i], chunk.values[: 252 + i])
        for i in range(9)
    ]
    assert_same_bits(Batch([chunk]).attend(window), Batch(steps).attend(window))


def test_a_sequence_of_more_spans_than_one_merge_loads_at_once(where, monkeypatch):
    """It has 66. With few multiprocessors, the merge takes wide slices in smaller batches."""
    sequences = random_sequences([(1, 38000)], 1, 7, 64, where)
    batch = Batch(sequences, packed=False)
    out = batch.attend()
    assert_close_to_float64(out, sequences)
    use_multiprocessors(monkeypatch, where, 1)
    assert_same_bits(batch.attend(), out)


def test_pages_behind_the_window_are_not_read(where):
    """An engine gives them to other requests."""
    sequences = random_sequences([(2, 300)], 1, 4, 128, where)
    out = Batch(sequences).attend(window=100)
    sequences[0].keys[:199] = torch.nan
    sequences[0].values[:199] = torch.nan
    batch = Batch(sequences)
    batch.block_table[:, :12] = -1
    assert_same_bits(batch.attend(window=100), out)


def test_columns_that_the_block_table_lacks_are_pages_outside_the_cache(where):
    batch = Batch(random_sequences([(1, 40), (1, 20)], 1, 4, 128, where))
    whole_table = batch.block_table
    batch.block_table = whole_table[:, :2]
    out = batch.attend()
    batch.block_table = whole_table
    assert_same_bits(batch.attend()[1], out[1])
    whole_table[:, 2] = -1
    assert_same_bits(batch.attend(), out)


def test_padding_gives_zeros_or_is_left_alone(where):
    sequences = random_sequences([(1, 40), (0, 0), (1, 0), (0, 9), (1, 200)], 1, 4, 128, where)
    batch = Batch(sequences)
    batch.q = torch.cat((batch.q, batch.q))
    out = batch.attend()
    assert_close_to_float64(out[[0, 2]], [sequences[0], sequences[4]])
    assert_same_bits(out[1], torch.zeros_like(out[1]))
    assert out[3:].isnan().all()


def test_a_sequence_beyond_the_limits_is_skipped_and_reported(where):
    sequences = random_sequences([(2, 40), (1, 50), (1, 200)], 1, 4, 128, where)
    batch = Batch(sequences)
    schedule = batch.schedule(max_query_length=1, max_length=100)
    out = batch.attend(schedule=schedule)
    assert_close_to_float64(out[2:3], sequences[1:2])
    assert out[[0, 1, 3]].isnan().all()
    with pytest.raises(ValueError, match="2 sequences were skipped"):
        schedule.check()
    schedule.check()


def test_a_schedule_is_reused_for_other_batches_and_for_a_view_of_q(where):
    sequences = random_sequences([(1, 300), (1, 20), (1, 150)], 1, 4, 128, where)
    batch = Batch(sequences)
    schedule = batch.schedule()
    out = batch.attend(schedule=schedule)
    q = torch.stack((batch.q, torch.full_like(batch.q, torch.nan)), dim=2)[:, :, 0]
    for count in (1, 0, 2):
        schedule.update(batch.query_starts[: count + 1], batch.lengths[:count])
        found = torch.full_like(out, torch.nan)
        paged_attention(q, batch.cache, batch.block_table, schedule, out=found)
        assert_same_bits(found[:count], out[:count])
        assert found[count:].isnan().all()


def test_bad_operands_are_refused():
    batch = Batch(random_sequences([(1, 40)], 2, 2, 64, "cpu"))
    q, cache, table, schedule = batch.q, batch.cache, batch.block_table, batch.schedule()
    with pytest.raises(ValueError, match="3 query heads cannot share 2"):
        batch.schedule(query_heads=3)
    with pytest.raises(ValueError, match="at least 1 key"):
        batch.schedule(window=0)
    with pytest.raises(ValueError, match="is for 1 sequences, not 2"):
        schedule.update(torch.arange(3).int(), torch.ones(2).int())
    with pytest.raises(TypeError, match="q must be bfloat16"):
        paged_attention(q.half(), cache, table, schedule)
    fp16_cache = PlainKVCache(*gaussian(2, 3, 2, 16, 64, dtype=torch.float16))
    with pytest.raises(TypeError, match="q must be float16"):
        paged_attention(q, fp16_cache, table, schedule)
    with pytest.raises(TypeError, match="keys must be float16"):
        write_kv_cache(fp16_cache, q[:, :2], q[:, :2], torch.tensor([0]))
    with pytest.raises(TypeError, match=r"block_table must be torch\.int32"):
        paged_attention(q, cache, table.long(), schedule)
    with pytest.raises(ValueError, match=r"is for 2 KV heads of 64 on cpu.* has 1 of 64"):
        paged_attention(q, PlainKVCache(*gaussian(2, 3, 1, 16, 64)), table, schedule)
    with pytest.raises(ValueError, match="sinks must be a contiguous vector of 4"):
        paged_attention(q, cache, table, schedule, sinks=torch.zeros(2))
    with pytest.raises(ValueError, match="softcap finite and not negative"):
        paged_attention(q, cache, table, schedule, softcap=-1)


def test_a_gpu_before_ampere_is_refused(monkeypatch):
    batch = Batch(random_sequences([(1, 40)], 1, 1, 64, "cpu"))
    gpus.emulate(monkeypatch)
    gpus.pretend(monkeypatch, tiles.TABLE[75].example)
    with pytest.raises(RouteError, match="needs sm_80 or later, not sm_75"):
        batch.schedule()


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_long_sequences_match_float64_on_any_split(monkeypatch, head_size):
    sequences = random_sequences([(4, 20000), (1, 5000), (3, 77)], 2, 8, head_size, "cuda")
    batch = Batch(sequences)
    out = batch.attend()
    assert_close_to_float64(out, sequences)
    assert_same_bits(Batch(sequences, packed=False, page_size=1).attend(), out)
    for multiprocessors in (1, 7, 400):
        use_multiprocessors(monkeypatch, "cuda", multiprocessors)
        assert_same_bits(batch.attend(), out)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_a_graph_of_schedule_write_and_attention_replays_with_changing_lengths(head_size):
    sequences = random_sequences([(1, 3000)] * 6, 2, 4, head_size, "cuda")
    batch, plain = Batch(sequences), Batch(sequences, packed=False)
    schedule = batch.schedule()
    new_keys, new_values = gaussian(2, 6, 2, head_size, device="cuda")
    slots = torch.full((6,), -1, device="cuda")

    def step():
        schedule.update(batch.query_starts, batch.lengths)
        write_kv_cache(batch.cache, new_keys, new_values, slots)
        return paged_attention(batch.q, batch.cache, batch.block_table, schedule)

    replay = graphs.capture(step)
    draw = random.Random(0)
    for seed in range(32):
        lengths = [draw.randint(1, draw.choice([20, 300, 3000])) for _ in sequences]
        batch.lengths.copy_(torch.tensor(lengths))
        plain.lengths.copy_(batch.lengths)
        last = batch.lengths.long() - 1
        pages = batch.block_table[torch.arange(6), last // 16].long()
        slots.copy_(pages * 16 + last % 16)
        for new, held in zip((new_keys, new_values), plain.cache.tensors, strict=True):
            new.copy_(gaussian(*new.shape, scale=2, seed=seed))
            held[pages, :, last % 16] = new
        assert_same_bits(replay(), plain.attend())
