"""The packed KV cache and its overflow pool: on the CPU, through the emulator and on a GPU."""

import random

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.formats import kv_cache
from kernel_routes.formats.kv_cache import HEAD_SIZES, PackedKVCache, PlainKVCache
from kernel_routes.formats.kv_pool import OverflowPool, OverflowPoolFullError
from kernel_routes.ops.kv_cache import (
    copy_kv_pages,
    unpack_kv_cache,
    write_kv_cache,
    zero_kv_pages,
)
from support.kv_caches import (
    LAYOUTS,
    any_bits,
    assert_entries_in_use,
    limit_host_memory,
    packed_cache,
    read_all,
    with_escapes,
    write,
)
from support.tensors import assert_same_bits, gaussian


def overflowing_slots(rows):
    encoded = kv_cache.encode(*rows.cpu().flatten(0, 1).chunk(2, dim=1))
    return int(kv_cache.has_overflowed(encoded.slots).sum())


def mixed_rows(draw, tokens, heads, head_size):
    """Each row has a scale of its own, and from none to all of its values are any 16 bits."""
    shape = tokens, heads, 2 * head_size
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    exponents = torch.randint(-135, 125, (tokens, heads, 1), generator=generator)
    usual = (torch.randn(shape, generator=generator) * 2.0**exponents).bfloat16()
    odd = any_bits(*shape, seed=draw.getrandbits(32)).view(torch.int16)
    special = torch.tensor([0, -0x8000, 1, 0x7F80, -0x80, 0x7FC0, -1], dtype=torch.int16)
    odd[..., ::2] = special[odd[..., ::2].long() % len(special)]
    odd_counts = torch.tensor([0, 2, 7, 9, 2 * head_size])
    odd_counts = odd_counts[torch.randint(5, (tokens, heads, 1), generator=generator)]
    is_odd = torch.rand(shape, generator=generator) * 2 * head_size < odd_counts
    return torch.where(is_odd, odd, usual.view(torch.int16)).view(torch.bfloat16)


@pytest.mark.parametrize("seed", range(9))
def test_any_bits_survive_writes_copies_and_zeroing_and_no_entry_leaks(where, seed, monkeypatch):
    limit_host_memory(monkeypatch, "1MiB")  # For small segments.
    draw = random.Random(seed)
    head_size, layout = HEAD_SIZES[seed % 3], [*LAYOUTS][seed // 3]
    pages, heads, page_size = 6, draw.randint(1, 3), draw.choice([1, 3, 4])
    slots = pages * page_size
    pool = OverflowPool(head_size, draw.choice([0, 5, slots]), where)
    caches = [packed_cache(pages, heads, page_size, pool, layout) for _ in range(2)]
    expected = torch.zeros(2, slots, heads, 2 * head_size, dtype=torch.bfloat16)
    for _ in range(24):
        layer = draw.randrange(2)
        cache = caches[layer]
        expected_bits = expected[layer].view(torch.int16)
        expected_pages = expected_bits.unflatten(0, (pages, page_size))
        first, second = torch.tensor(draw.sample(range(pages), 4)).chunk(2)
        action = draw.choice(["write", "write", "write", "copy", "zero", "overwrite"])
        if action == "write":
            chosen = draw.sample(range(slots), draw.randint(1, slots))
            rows = mixed_rows(draw, len(chosen), heads, head_size)
            pool.reserve(len(chosen) * heads)
            write(cache, rows, chosen)
            expected_bits[chosen] = rows.view(torch.int16)
        elif action == "copy":
            pool.reserve(len(first) * page_size * heads)
            copy_kv_pages(cache, first.to(where), second.to(where))
            expected_pages[second] = expected_pages[first]
        elif action == "zero":
            zero_kv_pages(cache, first.to(where))
            expected_pages[first] = 0
        else:
            cache.slots[first.to(where)] = 0
            pool.reclaim()
            expected_pages[first] = 0
        assert_same_bits(read_all(cache).cpu(), expected[layer])
        assert_entries_in_use(pool, overflowing_slots(expected.flatten(0, 1)))
    assert_same_bits(torch.stack([read_all(cache).cpu() for cache in caches]), expected)
    assert pool.entries.segments > 0
    pool.check()


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_every_bit_pattern_comes_back_among_like_values_and_among_unlike(where, head_size):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    shuffled = patterns[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    rows = torch.cat((patterns, shuffled)).view(torch.bfloat16).view(-1, 1, 2 * head_size)
    cache = packed_cache(len(rows), 1, 1, OverflowPool(head_size, len(rows) // 2, where))
    write(cache, rows, range(len(rows)))
    assert_same_bits(read_all(cache).cpu(), rows)
    assert_entries_in_use(cache.pool, len(rows) // 2)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_every_device_writes_the_same_bytes(where, head_size):
    rows = mixed_rows(random.Random(0), 64, 1, head_size)
    cache = packed_cache(64, 1, 1, OverflowPool(head_size, 64, where))
    write(cache, rows, range(64))
    expected = kv_cache.encode(*rows[:, 0].chunk(2, dim=1))
    found = cache.slots[:, 0, 0].cpu()
    overflows = kv_cache.has_overflowed(found)
    entries = kv_cache.entry_field(found)[overflows]
    assert torch.equal(
        cache.pool.entries.parts[0].patches.cpu()[entries], expected.patches[overflows]
    )
    kv_cache.entry_field(found)[overflows] = 0
    assert torch.equal(found, expected.slots)


def test_the_layout_is_the_documented_one():
    keys, values = torch.ones(2, 1, 64, dtype=torch.bfloat16)  # 0x3f80
    keys[0, 9] = -1.5  # 0xbfc0
    values[0, 17] = 0
    (slot,) = kv_cache.encode(keys, values).slots.tolist()
    low_bytes, nibbles = [0x80] * 128, [0x77] * 64
    low_bytes[3], nibbles[3] = 0xC0, 0x7F
    low_bytes[64 + 16 + 2], nibbles[32 + 2] = 0, 0x07
    escape = (2 * (32 + 2) + 1) << 4 | 0x38 >> 3
    assert slot == [*low_bytes, *nibbles, 0x38, 0x38, escape & 255, escape >> 8, *[0] * 12]


def test_seven_escapes_need_no_entry_even_if_they_are_huge_and_eight_need_one(where):
    rows = torch.ones(2, 1, 256, dtype=torch.bfloat16)
    rows[0, 0, 0:245:35] = 2.0**40
    rows[1, 0, 0:256:35] = 2.0**40
    cache = packed_cache(1, 1, 2, OverflowPool(128, 2, where))
    write(cache, rows[:1], [0])
    assert_entries_in_use(cache.pool, 0)
    write(cache, rows[1:], [1])
    assert_entries_in_use(cache.pool, 1)
    assert_same_bits(read_all(cache).cpu(), rows)


@pytest.mark.parametrize("capacity", [0, 3])
def test_a_full_pool_is_reported_and_growing_it_keeps_what_it_held(where, capacity):
    rows = any_bits(8, 1, 256, seed=0)
    cache = packed_cache(2, 1, 4, OverflowPool(128, capacity, where))
    write(cache, rows, range(8))
    found = read_all(cache).cpu()
    is_lost = found.isnan().all(dim=2).flatten()
    assert int(is_lost.sum()) == cache.pool.current_stats().lost_slots == 8 - capacity
    assert_same_bits(found[~is_lost], rows[~is_lost])
    cache.pool.reserve(8)
    with pytest.raises(OverflowPoolFullError, match=f"{8 - capacity} slots were lost"):
        cache.pool.check()

    write(cache, rows[is_lost], torch.nonzero(is_lost).flatten())
    cache.pool.check()
    assert_same_bits(read_all(cache).cpu(), rows)
    assert_entries_in_use(cache.pool, 8)


def test_a_copy_that_finds_the_pool_full_is_reported_and_spares_its_source(where):
    rows = any_bits(4, 1, 256, seed=0)
    cache = packed_cache(2, 1, 4, OverflowPool(128, 4, where))
    write(cache, rows, range(4))
    copy_kv_pages(cache, *torch.tensor([[0], [1]], device=where))
    found = read_all(cache).cpu()
    assert_same_bits(found[:4], rows)
    assert found[4:].isnan().all()
    with pytest.raises(OverflowPoolFullError, match="4 slots were lost"):
        cache.pool.check()


def test_a_header_that_names_another_slots_entry_cannot_free_it(where):
    """Such bytes are left by an engine's own copies, or by a recurrent state in the same memory."""
    rows = any_bits(2, 1, 256, seed=0)
    cache = packed_cache(3, 1, 2, OverflowPool(128, 4, where), fill=255)
    write(cache, rows, [0, 1])
    cache.slots[1] = cache.slots[0]
    write(cache, gaussian(4, 1, 256), range(2, 6))
    assert_entries_in_use(cache.pool, 2)
    assert_same_bits(read_all(cache).cpu()[:2], rows)


def test_padding_and_pages_outside_the_cache_are_skipped(where):
    cache = packed_cache(2, 2, 2, OverflowPool(128, 16, where))
    rows = any_bits(6, 2, 256, seed=0)
    write(cache, rows, [0, -1, 0, 3, 4, 2**32 + 1], padding_slot=0)
    copy_kv_pages(cache, *torch.tensor([[1, 2, -1, 1], [1, 0, 0, 2]], device=where))
    zero_kv_pages(cache, torch.tensor([-1, 2], device=where))
    expected = torch.cat((torch.zeros_like(rows[:3]), rows[3:4]))
    assert_same_bits(read_all(cache).cpu(), expected)
    assert_entries_in_use(cache.pool, 2)


@pytest.mark.parametrize("packed", [True, False])
def test_each_sequences_last_tokens_are_unpacked_and_nothing_around_them_is_written(where, packed):
    rows = with_escapes(40, 3, 256, seed=0, device=where)
    cache = packed_cache(5, 3, 8, OverflowPool(128, 120, where))
    if not packed:
        cache = PlainKVCache(*rows.new_zeros((5, 3, 8, 256)).chunk(2, dim=3))
    write(cache, rows, range(40))
    table = torch.tensor([[3, 0, -1, 4], [0, 0, 0, 0], [0, 0, 0, 2]], device=where).int()
    lengths = table.new_tensor([26, 9, 33])  # The last token is past the table's width.
    scratch = rows.new_full((2, 28, 3, 128), 7)
    unpack_kv_cache(cache, table, lengths, table.new_tensor([0, 21, 21, 24]), *scratch[:, 1:-1])
    zeros = torch.zeros_like(rows)
    first = rows[29:32], rows[:8], zeros[:8], rows[32:34]
    expected = torch.cat((*first, rows[22:24], zeros[:3]))
    assert_same_bits(torch.cat(tuple(scratch[:, 1:-1]), dim=2), expected)
    assert (scratch[:, [0, -1]] == 7).all()


def test_bad_operands_are_refused():
    pool = OverflowPool(64, 1, "cpu")
    cache = packed_cache(2, 1, 4, pool)
    rows, slots = gaussian(3, 1, 64), torch.arange(3)
    with pytest.raises(ValueError, match="64, 128 or 256, not 96"):
        OverflowPool(96, 1, "cpu")
    with pytest.raises(ValueError, match=r"page size, 208\], not \[2, 1, 4, 400\]"):
        PackedKVCache(torch.zeros(2, 1, 4, 400, dtype=torch.uint8), pool)
    with pytest.raises(ValueError, match="16-byte boundaries"):
        PackedKVCache(torch.zeros(2, 1, 4, 216, dtype=torch.uint8)[..., :208], pool)
    with pytest.raises(TypeError, match=r"values must be bfloat16, not torch\.float16"):
        write_kv_cache(cache, rows, rows.half(), slots)
    with pytest.raises(TypeError, match=r"slot_mapping must be torch\.int64"):
        write_kv_cache(cache, rows, rows, slots.int())
    with pytest.raises(ValueError, match=r"\[2, 1, 64\] on cpu, not \[3, 1, 64\]"):
        write_kv_cache(cache, rows, rows, slots[:2])
    with pytest.raises(ValueError, match=r"Their shapes are \[1, 3\], \[3\] and \[3\]"):
        unpack_kv_cache(cache, slots[None].int(), slots.int(), slots.int(), rows, rows.clone())
    with pytest.raises(ValueError, match="3 sources for 2 destinations"):
        copy_kv_pages(cache, slots, slots[:2])


def test_a_plain_float16_cache_keeps_every_bit(where):
    keys, values = any_bits(2, 20, 2, 64, seed=0, device=where).view(torch.float16)
    cache = PlainKVCache(*keys.new_zeros((2, 2, 2, 16, 64)))
    write_kv_cache(cache, keys, values, torch.arange(20, device=where))
    table, key_starts = torch.tensor([[0, 1], [0, 20]], dtype=torch.int32, device=where)
    found = torch.empty_like(keys), torch.empty_like(values)
    unpack_kv_cache(cache, table[None], key_starts[1:], key_starts, *found)
    assert_same_bits(torch.stack(found), torch.stack((keys, values)))
