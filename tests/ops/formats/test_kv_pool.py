"""How the overflow pool grows into host memory, and what it does when there is no more."""

import weakref

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.formats import kv_pool
from kernel_routes.formats.kv_cache import is_lost
from kernel_routes.formats.kv_entries import entry_bytes
from kernel_routes.formats.kv_pool import OverflowPool, OverflowPoolFullError
from kernel_routes.host_memory import Memory
from kernel_routes.ops.kv_cache import copy_kv_pages
from support.kv_caches import (
    any_bits,
    assert_entries_in_use,
    limit_host_memory,
    packed_cache,
    read_all,
    write,
)
from support.tensors import assert_same_bits, gaussian

HEAD_SIZE = 64
HOST_ENTRIES = 256  # In segments of 16.


@pytest.fixture(autouse=True)
def no_other_pools(monkeypatch):
    """The bounds are for a whole process."""
    monkeypatch.setattr(kv_pool, "_POOLS", weakref.WeakSet())


@pytest.fixture
def small_bound(monkeypatch):
    nbytes = HOST_ENTRIES * entry_bytes(HEAD_SIZE)
    limit_host_memory(monkeypatch, str(nbytes))
    return nbytes


def overflowing(tokens, seed=0):
    return any_bits(tokens, 1, 2 * HEAD_SIZE, seed=seed)


def reserve_and_write(cache, rows, first=0):
    cache.pool.reserve(rows.shape[0] * rows.shape[1])
    write(cache, rows, range(first, first + len(rows)))


def test_the_devices_entries_are_used_first(where, small_bound):
    cache = packed_cache(4, 1, 16, OverflowPool(HEAD_SIZE, 8, where))
    cache.pool.reserve(64)
    write(cache, overflowing(8), range(8))
    assert cache.pool.entries.parts[0].owners.all()
    assert_entries_in_use(cache.pool, 8)


def test_writes_that_take_no_entry_do_not_grow_the_pool(where, small_bound):
    cache = packed_cache(1, 1, 16, OverflowPool(HEAD_SIZE, 16, where))
    for _ in range(20):
        reserve_and_write(cache, torch.ones(16, 1, 2 * HEAD_SIZE, dtype=torch.bfloat16))
    assert cache.pool.current_stats() == (0, 16, 0, 0)


def test_slots_zeroed_behind_its_back_are_reclaimed_before_it_grows(where, small_bound):
    pool = OverflowPool(HEAD_SIZE, 8, where)
    caches = [packed_cache(2, 1, 16, pool) for _ in range(2)]
    for turn in range(10):
        for cache in caches:
            cache.slots.zero_()
            reserve_and_write(cache, overflowing(32, turn))
    for cache in caches:
        assert_same_bits(read_all(cache).cpu(), overflowing(32, 9))
    assert_entries_in_use(pool, 64)
    assert pool.capacity == 8 + 64


def test_more_caches_than_one_launch_takes_are_all_reclaimed(where, small_bound):
    pool = OverflowPool(HEAD_SIZE, 8, where)
    caches = [packed_cache(1, 1, 1, pool) for _ in range(130)]
    for cache in caches:
        reserve_and_write(cache, overflowing(1))
    for cache in caches[1:]:
        cache.slots.zero_()
    pool.reclaim()
    assert_entries_in_use(pool, 1)


def test_a_cache_that_is_gone_is_not_read_and_a_view_keeps_one_tracked(where, small_bound):
    pool = OverflowPool(HEAD_SIZE, 8, where)
    gone, kept = (packed_cache(1, 1, 16, pool) for _ in range(2))
    for cache in (gone, kept):
        reserve_and_write(cache, overflowing(16))
    gone.slots.zero_()
    kept.slots.zero_()
    view = kept.slots[0]
    del gone, kept, cache
    pool.reclaim()
    assert_entries_in_use(pool, 16)
    del view
    pool.reset()
    assert_entries_in_use(pool, 0)


def test_at_its_bound_it_counts_a_shortage_and_serves_again_once_entries_are_free(
    where, small_bound
):
    pool = OverflowPool(HEAD_SIZE, 0, where)
    cache = packed_cache(17, 1, 16, pool)
    reserve_and_write(cache, overflowing(HOST_ENTRIES))
    assert pool.shortages == 0
    reserve_and_write(cache, overflowing(16, seed=1))  # These keep the entries that they have.
    assert pool.shortages == 1
    pool.check()
    reserve_and_write(cache, overflowing(16), first=HOST_ENTRIES)
    assert pool.current_stats() == (HOST_ENTRIES, HOST_ENTRIES, small_bound, 16)
    with pytest.raises(OverflowPoolFullError, match=r"16 slots were lost.*MAX_KV_HOST_MEMORY"):
        pool.check()

    cache.slots[0] = 0
    reserve_and_write(cache, overflowing(16), first=HOST_ENTRIES)
    assert pool.shortages == 2
    assert_same_bits(read_all(cache).cpu()[HOST_ENTRIES:], overflowing(16))


def test_a_servers_lost_slots_read_as_zeros_and_can_be_found(where):
    pool = OverflowPool(HEAD_SIZE, 0, where)
    pool.read_lost_slots_as_zeros()
    pool.reset()
    cache = packed_cache(3, 1, 2, pool)
    write(cache, overflowing(1), [1])
    copy_kv_pages(cache, *torch.tensor([[0], [2]], device=where))
    assert not read_all(cache).view(torch.int16).any()
    assert is_lost(cache.slots).flatten().tolist() == [0, 1, 0, 0, 0, 1]


def test_pools_share_the_bound_and_none_takes_more_than_is_free(small_bound, monkeypatch):
    first, second = (OverflowPool(HEAD_SIZE, 0, "cpu") for _ in range(2))
    first.reserve(HOST_ENTRIES - 16)
    monkeypatch.setattr(kv_pool, "usable_memory", lambda: Memory(total=1 << 40, available=100))
    second.reserve(1)
    assert (second.capacity, second.shortages) == (0, 1)
    monkeypatch.setattr(kv_pool, "usable_memory", lambda: Memory(1 << 40, 1 << 40))
    second.reserve(17)
    assert (second.capacity, second.shortages) == (16, 2)


def test_ranks_confer_only_when_the_least_allowance_runs_out():
    pool = OverflowPool(HEAD_SIZE, 1000, "cpu")
    answers = [90, 90, -1]
    pool.agree_with_ranks(lambda count: min(count, answers.pop(0)))
    for _ in range(20):
        pool.reserve(10)
    assert (answers, pool.shortages) == ([-1], 0)
    pool.reserve(10)
    assert (answers, pool.shortages) == ([], 1)


def test_a_rank_that_resets_alone_keeps_what_it_promised_and_confers_no_sooner(small_bound):
    pool = OverflowPool(HEAD_SIZE, 8, "cpu")
    cache = packed_cache(4, 1, 16, pool)
    pool.reserve(64)
    offers = []
    pool.agree_with_ranks(lambda count: offers.append(count) or count)
    pool.reserve(1)
    pool.reset()
    (offered,) = offers
    reserve_and_write(cache, overflowing(offered))
    pool.check()
    assert offers == [offered]


def test_a_reset_mends_wiped_device_memory_and_gives_host_memory_back(where, small_bound):
    pool = OverflowPool(HEAD_SIZE, 8, where)
    cache = packed_cache(4, 1, 16, pool)
    pool.reserve(32)
    pool.preallocate(0)
    reserve_and_write(cache, overflowing(64))
    for tensor in (pool.state, *pool.entries.parts[0]):
        tensor.fill_(77)
    pool.reset()
    assert pool.stats() == (0, 8 + 32, 32 * entry_bytes(HEAD_SIZE), 0)
    reserve_and_write(cache, overflowing(64, seed=1))
    assert_same_bits(read_all(cache).cpu(), overflowing(64, seed=1))
    assert_entries_in_use(pool, 64)


@pytest.mark.gpu
def test_turning_a_cache_over_in_a_graph_leaks_no_entry_while_the_pool_grows(monkeypatch):
    """Thousands of blocks free and allocate at once, on the device and on the host."""
    limit_host_memory(monkeypatch, "8MiB")
    slots, heads = 4096, 4
    pool = OverflowPool(128, 4096, "cuda")
    cache = packed_cache(slots // 16, heads, 16, pool)
    odd = any_bits(slots, heads, 256, seed=0, device="cuda")
    usual = gaussian(slots, heads, 256, device="cuda")
    rows, mapping = usual.clone(), torch.arange(slots, device="cuda")
    write(cache, rows, mapping)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write(cache, rows, mapping)
        with pytest.raises(RuntimeError, match="not during capture"):
            pool.reserve(1)
    generator = torch.Generator("cuda").manual_seed(0)
    for turn in range(20):
        share = (0.5, 1, 0.99, 0.1)[turn % 4]
        is_odd = torch.rand(slots, heads, 1, device="cuda", generator=generator) < share
        bits = torch.where(is_odd, odd.roll(turn, 0).view(torch.int16), usual.view(torch.int16))
        rows.view(torch.int16).copy_(bits)
        mapping.copy_(torch.randperm(slots, device="cuda", generator=generator))
        allocated = torch.cuda.memory_allocated()
        pool.reserve(slots * heads)
        assert torch.cuda.memory_allocated() == allocated
        graph.replay()
        pool.check()
        assert_same_bits(read_all(cache).view(torch.int16)[mapping], bits)
        assert_entries_in_use(pool, int(is_odd.sum()))
    assert pool.shortages == 0


@pytest.mark.gpu
def test_no_slot_is_lost_while_the_host_runs_far_ahead(monkeypatch):
    limit_host_memory(monkeypatch, "8MiB")
    pool = OverflowPool(HEAD_SIZE, 1024, "cuda")
    pool.preallocate(4096)
    cache = packed_cache(4096, 1, 16, pool)
    rows = overflowing(65536).cuda()
    for slots in torch.arange(65536, device="cuda").split(512):
        torch.cuda._sleep(1_000_000)
        pool.reserve(len(slots))
        write(cache, rows[slots], slots)
    assert_same_bits(read_all(cache), rows)
    assert_entries_in_use(pool, 65536)


@pytest.mark.gpu
def test_two_ordinary_steps_are_reserved_without_waiting_in_under_a_gibibyte():
    layers, layer_slots = 36, 8192 * 8
    pool = OverflowPool(128, 65536, "cuda")
    pool.preallocate(layers * layer_slots)
    before = pool.stats()
    torch.cuda._sleep(500_000_000)
    slept = torch.cuda.current_stream().record_event()
    for _ in range(2 * layers):
        pool.reserve(layer_slots)
    assert not slept.query()
    for _ in range(20 * layers):
        pool.reserve(layer_slots)
    assert pool.current_stats() == before
    assert before.host_bytes < 1 << 30
