// Frees the pool entries whose slots something else has overwritten, and lists the host's free entries on their
// stack, which the caller has emptied. A thread checks one entry.
#include "kv_pool.cuh"
#include "ptx.cuh"

using namespace kernel_routes;

constexpr int kMaxSpans = 128;

struct Span {
  const char* first_slot;
  const char* last_slot;
};

struct Arguments {
  OverflowPool* pool;
  Span spans[kMaxSpans];  // Of caches. Memory elsewhere may have been freed.
  int span_count;
};

__device__ bool is_orphan(const Arguments& arguments, u32 entry, const char* owner) {
  for (int i = 0; i < arguments.span_count; ++i) {
    if (owner < arguments.spans[i].first_slot || owner > arguments.spans[i].last_slot) continue;
    const SlotHeader header = SlotHeader::of(owner);
    return !header.has_overflowed() || header.pool_entry() != entry;
  }
  return false;
}

extern "C" __global__ void __launch_bounds__(THREADS) kv_reclaim(const __grid_constant__ Arguments arguments) {
  OverflowPool& pool = *arguments.pool;
  ptx::wait_for_previous_kernel();
  for (u64 entry = blockIdx.x * THREADS + threadIdx.x; entry < pool.capacity; entry += gridDim.x * THREADS) {
    const char* owner = reinterpret_cast<const char*>(*pool.owner_of(entry));
    if (owner && !is_orphan(arguments, entry, owner)) continue;
    if (entry < pool.device_capacity) {
      if (owner) pool.release(entry, owner);
    } else {
      if (owner) *pool.owner_of(entry) = 0;
      pool.push_on_stack(entry);
    }
  }
}
