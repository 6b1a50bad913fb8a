// A loader warp owns one stage, and fills it from the cache. Slots outside the item may be stale, and read as zeros.
#pragma once

#include "paged_pipeline.cuh"

namespace kernel_routes::loader {

constexpr int kWarps = kStages;
constexpr int kLaneTokens = kStepTokens / kLanes;

// Where a lane's tokens of one step are. Null for one that is not to be read.
struct Slots {
  const char* of_lane[kLaneTokens];
};

__device__ inline const char* slot_of_lane(const char* slot, int lane) {
  return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, u64(slot), lane));
}

__device__ inline Slots look_up(const Arguments& arguments, const WorkItem& item, int step_start) {
  const int* table = arguments.block_table + item.sequence * arguments.table_stride;
  u32 pages[kLaneTokens];
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const int position = step_start + i * kLanes + lane_id();
    const int column = u32(position) / PAGE_SIZE;
    const bool is_wanted = position >= item.keys.begin && position < item.keys.end;
    pages[i] = is_wanted && column < arguments.table_columns ? table[column] : ~0u;
  }
  Slots slots;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const u32 position = step_start + i * kLanes + lane_id();
    const PagedCache& cache = arguments.cache;
    slots.of_lane[i] = pages[i] < cache.pages ? cache.slot(pages[i], item.kv_head, position % PAGE_SIZE) : nullptr;
  }
  return slots;
}

// How many adjacent slots start at this lane's. Zero if it only continues an earlier lane's run.
__device__ inline int run_length(const char* slot) {
  const char* previous = slot_of_lane(slot, max(lane_id() - 1, 0));
  const bool continues = previous && slot == previous + kSlotBytes;
  const u32 later_lanes = __ballot_sync(kAllLanes, continues) >> lane_id() >> 1;
  return slot && !continues ? __ffs(~later_lanes) : 0;
}

// The previous kernel may still be writing these slots, so they can come no nearer than L2.
__device__ inline void prefetch(const Slots& slots) {
#pragma unroll
  for (const char* slot : slots.of_lane) {
    const int length = run_length(slot);
    if (length > 0) ptx::prefetch_bytes_to_l2(slot, length * kSlotBytes);
  }
}

__device__ inline void finish_copies() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// Starts to copy the lanes' 32 tokens, 16 bytes at a time.
__device__ inline void copy_chunks(const Arguments& arguments, char* rows, const char* lane_slot) {
  constexpr int kTokenLanes = Reader::kChunks <= 16 ? 16 : kLanes;
  const i64 values_offset = arguments.values - arguments.cache.data;
#pragma unroll 8
  for (int first_token = 0; first_token < kLanes; first_token += kLanes / kTokenLanes) {
    const int token = first_token + lane_id() / kTokenLanes;
    const char* slot = slot_of_lane(lane_slot, token);
    const char* source = slot ? slot : arguments.cache.data;
#pragma unroll
    for (int first_chunk = 0; first_chunk < Reader::kChunks; first_chunk += kTokenLanes) {
      const int chunk = first_chunk + lane_id() % kTokenLanes;
      char* target = rows + token * Reader::kRowBytes + 16 * chunk;
      if (chunk < Reader::kChunks) ptx::copy_async(target, source + Reader::source_offset(chunk, values_offset), slot != nullptr);
    }
  }
}

// The same in far fewer instructions, if each of the two tiles is one run of packed slots. It says whether they are.
__device__ inline bool try_copy_tiles(char* rows, const char* lane_slot) {
  constexpr int kTileBytes = kTileTokens * kSlotBytes;
  const int token = lane_id() % kTileTokens;
  const char* tile = slot_of_lane(lane_slot, lane_id() - token);
  if (__ballot_sync(kAllLanes, !tile || lane_slot != tile + token * kSlotBytes)) return false;
  char* target = rows + lane_id() / kTileTokens * kTileBytes + 16 * token;
#pragma unroll
  for (int offset = 0; offset < kTileBytes; offset += 16 * kTileTokens) ptx::copy_async(target + offset, tile + 16 * token + offset);
  return true;
}

// The same, with a bulk copy for each run of packed slots. It returns how many bytes `landed` must expect.
__device__ inline int copy_runs(char* rows, const char* slot, ptx::Barrier& landed) {
  char* row = rows + lane_id() * kSlotBytes;
  const int length = run_length(slot);
  if (length > 0) ptx::load_bytes(row, slot, length * kSlotBytes, landed);
  if (!slot) {
#pragma unroll
    for (int chunk = 0; chunk < Reader::kChunks; ++chunk) reinterpret_cast<Words*>(row)[chunk] = {};
    ptx::publish_to_copy_engine();
  }
  return __popc(__ballot_sync(kAllLanes, slot != nullptr)) * kSlotBytes;
}

__device__ __forceinline__ void request(const Arguments& arguments, const Slots& slots, Stage& stage) {
  int bulk_bytes = 0;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    if constexpr (BULK_COPIES)
      bulk_bytes += copy_runs(stage.slots[i * kLanes], slots.of_lane[i], stage.landed);
    else if (!PACKED || !try_copy_tiles(stage.slots[i * kLanes], slots.of_lane[i]))
      copy_chunks(arguments, stage.slots[i * kLanes], slots.of_lane[i]);
  }
  if constexpr (BULK_COPIES) {
    if (lane_id() == 0) stage.landed.arrive_and_expect(bulk_bytes);
  }
}

__device__ __forceinline__ void receive(const Arguments& arguments, Stage& stage, int parity) {
  const Reader reader = stage.reader(0);
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) reader.clear(i * kLanes + lane_id());

  if constexpr (BULK_COPIES) stage.landed.wait(parity);
  finish_copies();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) reader.prepare(i * kLanes + lane_id(), arguments.pool);
  finish_copies();
}

__device__ __forceinline__ void run(const Arguments& arguments, const WorkItem& first_item, int warp) {
  Ring ring;
  bool is_first = true;
  for_each_item(arguments, first_item, [&](const WorkItem& item) {
#pragma unroll 1
    for (int position = first_step_start(item); position < item.keys.end; position += kStepTokens, ring.advance()) {
      if (ring.index != warp) continue;
      const Slots slots = look_up(arguments, item, position);
      Stage& stage = ring.stage();
      if (is_first) {
        const bool is_short = item.keys.end - item.keys.begin <= kShortestSpan;
        if constexpr (BULK_COPIES) {
          if (warp == 0 || is_short) prefetch(slots);
        }
        ptx::wait_for_previous_kernel();
        // Requests that were mixed would all land late, and then be consumed with none in flight.
        if (warp > 0) Ring{warp - 1}.stage().requested.wait(0);
      }
      stage.released.wait(ring.parity ^ 1);
      request(arguments, slots, stage);
      if (is_first && lane_id() == 0) stage.requested.arrive();
      is_first = false;
      receive(arguments, stage, ring.parity);
      stage.loaded.arrive();
    }
  });
}

}  // namespace kernel_routes::loader
