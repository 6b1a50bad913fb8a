// Frees the pool entries whose slots something else has overwritten. A thread checks one entry.
#include "kv_pool.cuh"
#include "ptx.cuh"

using namespace kernel_routes;

struct Arguments {
  OverflowPool* pool;
  const char* first_slot;  // Of one cache. Memory elsewhere may have been freed.
  const char* last_slot;
};

extern "C" __global__ void __launch_bounds__(THREADS) kv_reclaim(const __grid_constant__ Arguments arguments) {
  OverflowPool& pool = *arguments.pool;
  ptx::wait_for_previous_kernel();
  for (u64 entry = blockIdx.x * THREADS + threadIdx.x; entry < pool.capacity; entry += gridDim.x * THREADS) {
    const char* owner = reinterpret_cast<const char*>(pool.owners[entry]);
    if (owner < arguments.first_slot || owner > arguments.last_slot) continue;
    const SlotHeader header = SlotHeader::of(owner);
    if (!header.has_overflowed() || header.pool_entry() != entry) pool.release(entry, owner);
  }
}
