// The packed KV cache's overflow pool. Any thread of any block may allocate and release at the same time.
//
// Its first entries are in device memory, and are used first. The rest are in segments of pinned host memory,
// where atomics are not safe. So every counter is on the device, and a released host entry is only marked: it is
// handed out again once kv_reclaim.cu has listed it.
//
// An entry records the address of the slot that owns it. A slot's header is only a hint, since an engine may
// have zeroed or copied the slot, or put something else there.
#pragma once

#include "kv_slot.cuh"

namespace kernel_routes {

// It lives in device memory, so that a captured graph follows the pool as it grows. formats/kv_entries.py agrees.
struct OverflowPool {
  static constexpr u32 kNoEntry = ~0u;
  static constexpr int kMaxSegments = 4096;

  u64 device_free;    // Entries in the ring.
  u64 host_free;      // Entries on the stack.
  u64 host_released;  // Free entries that are not on the stack yet.
  u64 lost_slots;
  u64 head;
  u64 tail;

  u64 capacity;
  u64 device_capacity;
  u64 segment_shift;  // A segment has 2 ^ this many entries.
  u64 lost_word;      // What fills a lost slot: ones for NaNs, or zeros.
  // Each part holds its entries' patches, then their owners, and then a cell of the free list for each.
  char* device_part;
  char* segments[kMaxSegments];

  struct Place {
    char* part;
    u64 entries;
    u32 index;
  };

  __device__ Place place_of(u32 entry) const {
    if (entry < device_capacity) return {device_part, device_capacity, entry};
    const u32 index = entry - u32(device_capacity);
    const u32 entries = 1u << segment_shift;
    return {segments[index >> segment_shift], entries, index & (entries - 1)};
  }

  __device__ char* patches_of(u32 entry) const {
    const Place place = place_of(entry);
    return place.part + u64(place.index) * kPatchBytes;
  }

  // Zero for a free entry.
  __device__ u64* owner_of(u32 entry) const {
    const Place place = place_of(entry);
    return reinterpret_cast<u64*>(place.part + place.entries * kPatchBytes) + place.index;
  }

  // The device's cells are a ring, whose empty cells hold kNoEntry. The host's are a stack.
  __device__ u32* cell(u32 number) const {
    const Place place = place_of(number);
    return reinterpret_cast<u32*>(place.part + place.entries * (kPatchBytes + sizeof(u64))) + place.index;
  }

  // Null unless the header names an entry.
  __device__ const char* find_patches(const SlotHeader& header) const {
    if (!header.has_overflowed() || header.pool_entry() >= capacity) return nullptr;
    return patches_of(header.pool_entry());
  }

  // Each 16 bytes of a slot that found the pool full. Its header marks overflow, and names kNoEntry.
  __device__ Words lost_slot_chunk(int offset) const {
    const u32 word = lost_word;
    if (offset != kHeaderOffset) return {{word, word, word, word}};
    return {{(word & (kMaxBase | kMaxBase << 8)) | SlotHeader::kOverflowBit, kNoEntry, 0, 0}};
  }

  // If the pool is full, it counts the slot as lost and returns kNoEntry.
  __device__ u32 allocate(const char* slot) {
    u32 entry = take_from_ring();
    if (entry == kNoEntry) entry = take_from_stack();
    if (entry == kNoEntry) {
      atomicAdd(&lost_slots, 1ull);
    } else {
      *owner_of(entry) = u64(slot);
    }
    return entry;
  }

  // Does nothing unless the slot owns the entry.
  __device__ void release(u32 entry, const char* slot) {
    if (entry >= capacity) return;
    u64* owner = owner_of(entry);
    if (entry >= device_capacity) {
      if (*owner != u64(slot)) return;
      *owner = 0;
      atomicAdd(&host_released, 1ull);
      return;
    }
    if (atomicCAS(owner, u64(slot), 0ull) != u64(slot)) return;
    __threadfence();
    u32* last = cell(atomicAdd(&tail, 1ull) % device_capacity);
    while (atomicCAS(last, kNoEntry, entry) != kNoEntry) {}  // The thread that empties this cell is already running.
    atomicAdd(&device_free, 1ull);
  }

  // For a slot that is being rewritten. If it still needs an entry it keeps its own, which cannot fail.
  __device__ u32 reassign(const SlotHeader& old_header, const char* slot, bool needs_entry) {
    const u32 old_entry = old_header.has_overflowed() ? old_header.pool_entry() : kNoEntry;
    if (!needs_entry) {
      if (old_entry != kNoEntry) release(old_entry, slot);  // An ordinary write never reads the pool.
      return kNoEntry;
    }
    if (old_entry < capacity && *owner_of(old_entry) == u64(slot)) return old_entry;
    return allocate(slot);
  }

  // No kernel that allocates may be running.
  __device__ void push_on_stack(u32 entry) { *cell(device_capacity + atomicAdd(&host_free, 1ull)) = entry; }

 private:
  // Returns the count before, and leaves one that is not positive as it was.
  __device__ static i64 count_down(u64* count) {
    const i64 before = atomicAdd(count, ~0ull);
    if (before <= 0) atomicAdd(count, 1ull);
    return before;
  }

  __device__ u32 take_from_ring() {
    if (count_down(&device_free) <= 0) return kNoEntry;
    u32* first = cell(atomicAdd(&head, 1ull) % device_capacity);
    u32 entry = kNoEntry;
    while (entry == kNoEntry) entry = atomicExch(first, kNoEntry);  // The thread that fills this cell is already running.
    __threadfence();
    return entry;
  }

  __device__ u32 take_from_stack() {
    const i64 height = count_down(&host_free);
    return height > 0 ? *cell(device_capacity + height - 1) : kNoEntry;
  }
};

}  // namespace kernel_routes
