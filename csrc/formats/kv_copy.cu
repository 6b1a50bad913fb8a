// Copies or zeroes pages of a packed KV cache, with a warp for each slot. A copy gets a pool entry of its own.
#include "kv_pool.cuh"
#include "ptx.cuh"

using namespace kernel_routes;

struct Arguments {
  PagedCache cache;
  OverflowPool* pool;
  const i64* sources;  // Null to zero the destinations.
  const i64* destinations;
  int count;
};

extern "C" __global__ void __launch_bounds__(THREADS) kv_copy(const __grid_constant__ Arguments arguments) {
  const PagedCache& cache = arguments.cache;
  OverflowPool& pool = *arguments.pool;
  const u32 index = blockIdx.x * (THREADS / kLanes) + warp_id();
  const int pair = index / cache.page_size;
  const int token = index % cache.page_size;
  const int head = blockIdx.y;
  const int lane = lane_id();
  ptx::wait_for_previous_kernel();
  if (pair >= arguments.count) return;

  const u64 destination_page = arguments.destinations[pair];
  if (destination_page >= cache.pages) return;
  char* destination = cache.slot(destination_page, head, token);
  const char* source = nullptr;
  if (arguments.sources) {
    const u64 source_page = arguments.sources[pair];
    if (source_page >= cache.pages || source_page == destination_page) return;
    source = cache.slot(source_page, head, token);
  }

  const char* patches = source ? pool.find_patches(SlotHeader::of(source)) : nullptr;
  u32 entry = OverflowPool::kNoEntry;
  if (lane == 0) entry = pool.reassign(SlotHeader::of(destination), destination, patches != nullptr);
  __syncwarp();
  entry = __shfl_sync(kAllLanes, entry, 0);
  const bool is_lost = patches && entry == OverflowPool::kNoEntry;

  if (patches && !is_lost && 16 * lane < kPatchBytes)
    reinterpret_cast<Words*>(pool.patches_of(entry))[lane] = reinterpret_cast<const Words*>(patches)[lane];
  for (int offset = 16 * lane; offset < kSlotBytes; offset += 16 * kLanes) {
    Words chunk = source ? *reinterpret_cast<const Words*>(source + offset) : Words{};
    if (patches && offset == kHeaderOffset) chunk[1] = entry;
    *reinterpret_cast<Words*>(destination + offset) = is_lost ? pool.lost_slot_chunk(offset) : chunk;
  }
}
