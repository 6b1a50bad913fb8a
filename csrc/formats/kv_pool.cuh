// The packed KV cache's overflow pool. Any thread of any block may allocate and release at the same time.
//
// An entry records the address of the slot that owns it. A slot's header is only a hint, since an engine may
// have zeroed or copied the slot, or put something else there.
#pragma once

#include "kv_slot.cuh"

namespace kernel_routes {

// It lives in device memory, so that a captured graph follows the pool as it grows.
struct OverflowPool {
  static constexpr u32 kNoEntry = ~0u;

  char* patches;
  u64* owners;  // Zero for a free entry.
  u32* queue;   // A ring of the free entries. Its other cells hold kNoEntry.
  u64 capacity;
  u64 head;
  u64 tail;
  u64 free_entries;
  u64 lost_slots;

  __device__ char* patches_of(u32 entry) const { return patches + u64(entry) * kPatchBytes; }

  // Null unless the header names an entry.
  __device__ const char* find_patches(const SlotHeader& header) const {
    if (!header.has_overflowed() || header.pool_entry() >= capacity) return nullptr;
    return patches_of(header.pool_entry());
  }

  // If the pool is full, it counts the slot as lost and returns kNoEntry.
  __device__ u32 allocate(const char* slot) {
    if (i64(atomicAdd(&free_entries, ~0ull)) <= 0) {
      atomicAdd(&free_entries, 1ull);
      atomicAdd(&lost_slots, 1ull);
      return kNoEntry;
    }
    u32* cell = queue + atomicAdd(&head, 1ull) % capacity;
    u32 entry = kNoEntry;
    while (entry == kNoEntry) entry = atomicExch(cell, kNoEntry);  // The thread that fills this cell is already running.
    __threadfence();
    owners[entry] = u64(slot);
    return entry;
  }

  // Does nothing unless the slot owns the entry.
  __device__ void release(u32 entry, const char* slot) {
    if (entry >= capacity) return;
    if (atomicCAS(owners + entry, u64(slot), 0ull) != u64(slot)) return;
    __threadfence();
    u32* cell = queue + atomicAdd(&tail, 1ull) % capacity;
    while (atomicCAS(cell, kNoEntry, entry) != kNoEntry) {}  // As is the thread that empties this one.
    atomicAdd(&free_entries, 1ull);
  }
};

}  // namespace kernel_routes
