"""The KV cache's and attention's kernels, on ragged batches with overflow."""

import torch

from kernel_routes.ops import kv_cache
from kernel_routes.ops.rope_kv_write import HeadNorms, Rotary, rope_and_write_kv_cache
from support.dense_batches import prefill
from support.kv_caches import Batch, random_sequences
from support.tensors import assert_same_bits

for head_size, group, query_length in ((64, 7, 1), (128, 5, 9), (256, 3, 4)):
    sequences = random_sequences(
        [(query_length, 333), (1, 1), (1, 70)], 2, group, head_size, "cuda"
    )
    batch = Batch(sequences)
    plain = Batch(sequences, packed=False, page_size=5, layout="token-major")
    assert_same_bits(batch.attend(window=200), plain.attend(window=200))
    assert_same_bits(prefill(sequences, window=200), batch.attend(window=200))
    prefill(random_sequences([(300, 400)] * 4, 2, group, head_size, "cuda"))

    slots = torch.tensor([0, -1, 2], device="cuda")
    positions = torch.tensor([4, 5, -1], device="cuda")
    norms = HeadNorms(*(batch.q[0, head].clone() for head in range(2)), eps=1e-6)
    for cache, interleaved in ((Batch(sequences).cache, False), (plain.cache, True)):
        qkv = [x[:3].clone() for x in (batch.q, sequences[0].keys, sequences[0].values)]
        rotary = Rotary(batch.q.new_ones(5, head_size // 2), interleaved, norms)
        rope_and_write_kv_cache(cache, *qkv, slots, positions, rotary)

    keys, values = (torch.empty_like(sequences[0].keys[3:]) for _ in range(2))
    starts = batch.lengths.new_tensor([0, len(keys)])
    for each in (plain, batch):
        table = each.block_table[:1]
        kv_cache.unpack_kv_cache(each.cache, table, each.lengths[:1], starts, keys, values)
    assert_same_bits(keys, sequences[0].keys[3:])
    used, unused = batch.block_table[:2, 1:].long()
    batch.cache.pool.reserve(batch.cache.slots[used].shape[:3].numel())
    kv_cache.copy_kv_pages(batch.cache, used, unused)
    kv_cache.zero_kv_pages(batch.cache, used)
    batch.cache.slots.zero_()
    batch.cache.pool.reclaim()
    batch.cache.pool.check()
    assert batch.cache.pool.stats().entries_in_use == 0
print("workload finished")
