// What the warps of paged_attention.cu share: its arguments, its work, and a ring of stages that hold a step each.
#pragma once

#include "kv_readers.cuh"
#include "schedule.cuh"
#include "softmax.cuh"

namespace kernel_routes {

struct Arguments {
  PagedCache cache;
  const char* values;  // Of a plain cache, whose keys are in `cache`. They have the same strides.
  const OverflowPool* pool;
  Schedule schedule;
  AttentionOutput output;
  PartialRow* partials;
  const u16* queries;
  i64 query_token_stride;
  i64 query_head_stride;
  const int* block_table;
  i64 table_stride;
  int table_rows;
  int table_columns;
  int unit_rows;
  int window;
  int window_rows;  // The window times the group, or more than any sequence has.
  float scale;
  float softcap;  // Zero for none.
};

using Reader = Choose<PACKED, PackedReader, PlainReader>;
using Element = Choose<FP16, Fp16, Bf16>;
static_assert(PACKED ? !FP16 : !BULK_COPIES);

constexpr int kStages = STAGES;
constexpr int kRowTiles = ROW_TILES;  // Of 8 rows each.
constexpr int kTiles = kStepTokens / kTileTokens;
static_assert(kShortestSpan % kStepTokens == 0);

// One row of queries in one step. It is an odd number of 16-byte chunks long, which avoids bank conflicts.
struct alignas(16) StepRow {
  union {
    float scores[kStepTokens];  // Of each 16 keys, number i is at 2 * (i % 8) + i / 8.
    u32 weight_pairs[kStepTokens / 2];
  };
  // These are of the span so far.
  float maximum;
  float weight_sum;
  float rescale;  // What the sums of its earlier steps are multiplied by.
};

// Each barrier is named for what has happened to the stage.
struct alignas(128) Stage {
  char slots[kStepTokens][Reader::kRowBytes];
  char plane[kStepTokens * Reader::kPlaneRowBytes + 16];
  StepRow rows[8 * kRowTiles];
  ptx::Barrier requested;  // For the first time.
  ptx::Barrier landed;
  ptx::Barrier loaded;
  ptx::Barrier released;  // The slots and the plane may be overwritten.
  ptx::Barrier scored;
  ptx::Barrier weighted;
  ptx::Barrier consumed;  // And so may the rows.

  __device__ Reader reader(int tile) { return {slots[tile * kTileTokens], plane + tile * kTileTokens * Reader::kPlaneRowBytes}; }
};
static_assert(kStages * sizeof(Stage) <= SHARED_BYTES);

// A warp's place in the ring. Every warp counts every step of its block, whether or not it takes part.
struct Ring {
  int index = 0;
  int parity = 0;

  __device__ Stage& stage() const { return reinterpret_cast<Stage*>(ptx::shared_memory())[index]; }

  __device__ void advance() {
    if (++index < kStages) return;
    index = 0;
    parity ^= 1;
  }
};

// In an mma's result, a lane holds two rows of queries, for each of two keys or columns that are 8 apart.
__device__ inline int lane_row(int row_tile, int which) { return 8 * row_tile + lane_id() % 4 * 2 + which; }
__device__ inline int lane_line(int which) { return lane_id() / 4 + 8 * which; }

__device__ inline int first_step_start(const WorkItem& item) { return u32(item.keys.begin) / kStepTokens * kStepTokens; }

template <class Visit>
__device__ __forceinline__ void for_each_item(const Arguments& arguments, WorkItem item, Visit visit) {
  const Range later_items = item.later_items;
#pragma unroll 1
  for (int next = later_items.begin;; ++next) {
    // The schedule may have been made for more tokens or sequences than this call has.
    item.rows = min(item.rows, arguments.output.tokens * arguments.output.group - item.first_row);
    if (item.sequence >= arguments.table_rows) item.keys = {};
    if (next < later_items.end) ptx::prefetch_to_l2(arguments.schedule.items + next);
    visit(item);
    if (next == later_items.end) return;
    item = arguments.schedule.items[next];
  }
}

}  // namespace kernel_routes
