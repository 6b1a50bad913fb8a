// Stores a token's key and value for one head, in a packed cache or a plain one.
//
// A group of adjacent lanes holds both, a chunk of each to a lane. Groups talk through their warp alone, so
// there is no shared memory and no barrier. All lanes of a warp must make each call together.
#pragma once

#include "kv_pool.cuh"
#include "ptx.cuh"
#include "rows.cuh"

namespace kernel_routes {

constexpr int kGroupLanes = kHeadSize / kChunkValues;
constexpr int kBlockGroups = THREADS / kGroupLanes;

__device__ inline int lane_in_group() { return threadIdx.x % kGroupLanes; }
__device__ inline u32 from_other_lane(u32 value, int flipped) { return __shfl_sync(kAllLanes, value, lane_id() ^ flipped); }

// One reduction of the whole warp for each group, since those of part of a warp would run in turn.
template <class Reduce>
__device__ inline u32 over_group(u32 value, Reduce reduce) {
  u32 result = 0;
#pragma unroll
  for (int group = 0; group < kLanes / kGroupLanes; ++group) {
    const bool is_mine = lane_id() / kGroupLanes == group;
    const u32 reduced = reduce(is_mine ? value : 0);
    if (is_mine) result = reduced;
  }
  return result;
}

__device__ inline u32 group_sum(u32 value) {
  return over_group(value, [](u32 each) { return __reduce_add_sync(kAllLanes, each); });
}

__device__ inline u32 group_max(u32 value) {
  return over_group(value, [](u32 each) { return __reduce_max_sync(kAllLanes, each); });
}

// [tokens, heads, head size]
struct Heads {
  u16* data;
  i64 token_stride;
  i64 head_stride;

  __device__ Words* chunk(u32 token, u32 head) const {
    return reinterpret_cast<Words*>(data + token * token_stride + head * head_stride) + lane_in_group();
  }
};

struct alignas(8) EightBytes {
  u32 word[2];
};

// A lane's share of a key or a value, in the slot's order.
struct SplitChunk {
  EightBytes low;  // Number lane_in_group() of the row's.
  u32 high[2];     // For the low halves of a word of nibbles, and for the high halves.

  // Which word of the row's nibbles.
  __device__ static int word() { return (lane_in_group() & ~3) + lane_id() % 2 * 2 + lane_id() / 2 % 2; }

  __device__ explicit SplitChunk(const Words& chunk) {
    // Two lanes interleave their chunks, and the even one takes the first half.
    const bool is_odd = lane_id() & 1;
    u32 interleaved[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 received = from_other_lane(is_odd ? chunk[i] : chunk[2 + i], 1);
      const u32 first = is_odd ? received : chunk[i];
      const u32 second = is_odd ? chunk[2 + i] : received;
      low.word[i] = __byte_perm(first, second, 0x6240);
      interleaved[i] = __byte_perm(first, second, 0x7351);
    }
    // A byte's two nibbles are 16 values apart.
    const bool is_upper = lane_id() & 2;
    const u32 received = from_other_lane(is_upper ? interleaved[0] : interleaved[1], 2);
    high[0] = is_upper ? received : interleaved[0];
    high[1] = is_upper ? interleaved[1] : received;
  }

  // How many of the exponents reach a limit of at most 128. The set bits stop any borrow.
  __device__ u32 count_from(u32 limit) const {
    const auto reached = [&](u32 bytes) { return ((bytes | 0x80 * kEachByte) - limit * kEachByte) & 0x80 * kEachByte; };
    return __popc(reached(high[0]) | reached(high[1]) >> 1);
  }
};

__device__ inline u32 largest_exponent(const Words& chunk) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) largest = max(largest, max(chunk[i] << 1, chunk[i] << 17));
  return group_max(largest >> 25);
}

// Finds the lowest base whose window covers the most values. One that ended at the largest value would lose them
// all to an outlier, so the window slides down from there while enough values are left. One step is usual.
struct BaseSearch {
  int candidate;
  u32 base = 0;
  u32 covered = 0;
  bool is_done = false;

  __device__ explicit BaseSearch(const Words& chunk) : candidate(max(int(largest_exponent(chunk)) - kWindowSize + 1, 0)) {}

  __device__ void step(const SplitChunk& split) {
    const u32 inside = split.count_from(candidate) - split.count_from(candidate + kWindowSize);
    const u32 left = kChunkValues - split.count_from(candidate + kWindowSize - 1);
    const u32 counts = group_sum(inside | left << 16);
    if ((counts & 0xffff) >= covered) {
      covered = counts & 0xffff;
      base = candidate;
    }
    is_done = candidate == 0 || counts >> 16 < covered;
    if (!is_done) --candidate;
  }
};

struct EncodedWord {
  u32 nibbles = 0;
  u32 patches = 0;

  __device__ EncodedWord(const SplitChunk& split, u32 base) {
    const u32 bases = base * kEachByte;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 high = split.high[half];
      const u32 offsets = ((high | 0x80 * kEachByte) - bases) & 7 * kEachByte;
      const u32 signs = high >> 4 & 8 * kEachByte;
      nibbles |= (signs | offsets) << 4 * half;
      patches |= (((bases + offsets) ^ high) >> 3 & 15 * kEachByte) << 4 * half;
    }
  }
};

// Gives lane i + 1 the group's escape number i, in ascending order, and the other lanes zero.
__device__ inline u32 deal_escapes(u32 key_patches, u32 value_patches, u32 count) {
  u32 dealt = 0;
#pragma unroll 1
  for (u32 place = 1; __ballot_sync(kAllLanes, place <= count); ++place) {
    const bool of_value = key_patches == 0;
    const u32 patches = of_value ? value_patches : key_patches;
    const int shift = (__ffs(patches) - 1) & 28;
    const int nibble = 8 * (of_value * kGroupLanes + SplitChunk::word()) + shift / 4;
    const u32 mine = patches ? Escape::of(nibble, patches >> shift & 15).bits : ~0u;
    const u32 lowest = ~group_max(~mine);
    if (lowest == mine) (of_value ? value_patches : key_patches) &= ~(15u << shift);
    if (place <= count && place == lane_in_group()) dealt = lowest;
  }
  return dealt;
}

// Where one group's key and value go. Making one starts its reads, so make it early.
struct SlotWriter {
  char* slot;  // Null for padding.
  SlotHeader old_header;

  __device__ explicit SlotWriter(char* slot) : slot(slot), old_header{} {
    if (PACKED && slot && lane_in_group() == 0) old_header = SlotHeader::of(slot);
  }

  __device__ void store_plain(const Words& key, const Words& value, i64 value_offset) const {
    if (!slot) return;
    reinterpret_cast<Words*>(slot)[lane_in_group()] = key;
    reinterpret_cast<Words*>(slot + value_offset)[lane_in_group()] = value;
  }

  // The slot's entry from now on, if it needs one.
  __device__ u32 exchange_entry(OverflowPool* pool, bool overflows) const {
    u32 entry = OverflowPool::kNoEntry;
    if (slot && lane_in_group() == 0) entry = pool->reassign(old_header, slot, overflows);
    __syncwarp();  // The old header has been read before any lane writes the new one.
    return __shfl_sync(kAllLanes, entry, lane_id() - lane_in_group());
  }

  __device__ void store_packed(const Words& key, const Words& value, OverflowPool* pool) const {
    const SplitChunk splits[2] = {SplitChunk(key), SplitChunk(value)};
    BaseSearch searches[2] = {BaseSearch(key), BaseSearch(value)};
#pragma unroll 1
    do {
      searches[0].step(splits[0]);
      searches[1].step(splits[1]);
    } while (__ballot_sync(kAllLanes, !searches[0].is_done || !searches[1].is_done));
    const EncodedWord words[2] = {{splits[0], searches[0].base}, {splits[1], searches[1].base}};
    const u32 escapes = 2 * kHeadSize - searches[0].covered - searches[1].covered;
    const bool overflows = escapes > kMaxEscapes;

    // The first eight lanes hold 16 bits of the header each.
    const int lane = lane_in_group();
    u32 header = deal_escapes(words[0].patches, words[1].patches, overflows ? 0 : escapes);
    const u32 entry = exchange_entry(pool, overflows);
    if (lane == 0) header = searches[0].base | searches[1].base << 8 | (overflows ? SlotHeader::kOverflowBit : 0);
    if (overflows && lane / 2 == 1) header = entry >> lane % 2 * 16;

    if (!slot) return;
    if (overflows && entry == OverflowPool::kNoEntry) {
#pragma unroll 1
      for (int i = lane; i < kSlotBytes / 16; i += kGroupLanes) reinterpret_cast<Words*>(slot)[i] = pool->lost_slot_chunk(16 * i);
      return;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      reinterpret_cast<EightBytes*>(slot)[i * kGroupLanes + lane] = splits[i].low;
      reinterpret_cast<u32*>(slot + kNibblesOffset)[i * kGroupLanes + SplitChunk::word()] = words[i].nibbles;
    }
    if (lane < 8) reinterpret_cast<u16*>(slot + kHeaderOffset)[lane] = header;
    if (overflows) {
      u32* patches = reinterpret_cast<u32*>(pool->patches_of(entry)) + SplitChunk::word();
      patches[0] = words[0].patches;
      patches[kGroupLanes] = words[1].patches;
    }
  }
};

// The previous kernel may be writing any operand. What this reads is therefore only a guess, good for a prefetch.
// It goes round L1, where a stale line would outlast the wait.
__device__ inline i64 guess(const i64* number) { return *static_cast<const volatile i64*>(number); }

// Later tokens' blocks do not start until the previous kernel has ended, and have nothing to gain from a prefetch.
constexpr u32 kPrefetchedTokens = 256;

struct Destination {
  PagedCache cache;  // Of a plain cache, the keys.
  char* plain_values;
  OverflowPool* pool;
  const i64* slot_mapping;
  i64 padding_slot;

  // Null for padding.
  __device__ char* find_slot(i64 number, u32 head) const {
    if (number == padding_slot || u64(number) >= u64(cache.pages) * cache.page_size) return nullptr;
    return cache.slot(u32(number) / cache.page_size, head, u32(number) % cache.page_size);
  }

  __device__ void prefetch(u32 token, u32 head) const {
    if (!PACKED) return;
    if (const char* slot = find_slot(guess(slot_mapping + token), head)) ptx::prefetch_to_l2(slot + kHeaderOffset);
  }

  __device__ void store(const SlotWriter& writer, const Words& key, const Words& value) const {
    if constexpr (PACKED)
      writer.store_packed(key, value, pool);
    else
      writer.store_plain(key, value, plain_values - cache.data);
  }
};

}  // namespace kernel_routes
