// An accumulator warp sums some columns of every step's weighted values, and writes its share of the results.
#pragma once

#include "paged_pipeline.cuh"

namespace kernel_routes::accumulator {

constexpr int kWarps = ACCUMULATORS;
constexpr int kWarpColumns = kHeadSize / kWarps;
constexpr int kColumnTiles = kWarpColumns / 16;
static_assert(kWarpColumns % 32 == 0);

// A lane's share of the sums of one row tile, for its warp's columns.
struct alignas(16) Sums {
  float maximum[2] = {kNoMaximum, kNoMaximum};
  float weight_sum[2] = {};
  float columns[kColumnTiles][4] = {};

  // Number `which` of the lane's two rows has 2 * kColumnTiles columns here.
  __device__ float& column(int which, int i) { return columns[i / 2][i % 2 * 2 + which]; }

  __device__ void merge(Sums& later) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Rescaling rescaling(maximum[which], later.maximum[which]);
      maximum[which] = rescaling.maximum;
      weight_sum[which] = rescaling.add(weight_sum[which], later.weight_sum[which]);
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) column(which, i) = rescaling.add(column(which, i), later.column(which, i));
    }
  }

  __device__ void write_partial(const Arguments& arguments, const WorkItem& item, int partial, int row_tile, int warp) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (lane_row(row_tile, which) >= item.rows) continue;
      PartialRow& out = arguments.partials[i64(partial) * arguments.unit_rows + lane_row(row_tile, which)];
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) out.sums[warp * kWarpColumns + lane_line(i)] = column(which, i);
      if (warp == 0 && lane_id() < 4) {
        out.maximum = maximum[which];
        out.weight_sum = weight_sum[which];
      }
    }
  }

  // Lane i knows the number of the item's row i in the output.
  __device__ void write_output(const AttentionOutput& output, const WorkItem& item, u32 lane_out_row, int row_tile, int warp) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const u32 out_row = __shfl_sync(kAllLanes, lane_out_row, lane_row(row_tile, which));
      if (lane_row(row_tile, which) >= item.rows) continue;
      u16* out = output.data + u64(out_row) * kHeadSize + warp * kWarpColumns;
      const int row = item.first_row + lane_row(row_tile, which);
      const float normalizer = output.normalizer(item.kv_head, row, maximum[which], weight_sum[which]);
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) out[lane_line(i)] = output.round<Element>(column(which, i), normalizer);
    }
  }
};

// The sums of an item's spans so far. They are needed only once a span, so they take no registers. They follow the
// stages in shared memory if there is room. Otherwise they are on the stack.
class MergedSums {
 public:
  __device__ MergedSums() {
    if constexpr (!kAreShared) ptx::keep_on_stack(on_stack_);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) store(r, {});
  }

  // Whole, since single words would meet in the same banks.
  __device__ Sums load(int row_tile) { return place(row_tile); }
  __device__ void store(int row_tile, const Sums& sums) { place(row_tile) = sums; }

 private:
  static constexpr int kThreads = kWarps * kLanes;  // They are the block's first.
  static constexpr bool kAreShared = kStages * sizeof(Stage) + kRowTiles * kThreads * sizeof(Sums) <= SHARED_BYTES;

  __device__ Sums& place(int row_tile) {
    if constexpr (kAreShared) return reinterpret_cast<Sums*>(&Ring{kStages}.stage())[row_tile * kThreads + threadIdx.x];
    return on_stack_[row_tile];
  }

  Sums on_stack_[kRowTiles];
};

struct StepValues {
  Words operands[kTiles][kColumnTiles];
};

__device__ __forceinline__ StepValues load_values(Stage& stage, int warp) {
  StepValues values;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const Reader::Columns<true> columns(stage.reader(tile));
#pragma unroll
    for (int c = 0; c < kColumnTiles; c += 2) {
      const Fragments fragments = columns.load(warp * kWarpColumns + 16 * c);
#pragma unroll
      for (int half = 0; half < 2; ++half) values.operands[tile][c + half] = fragments.half[half];
    }
  }
  return values;
}

__device__ __forceinline__ void add_step(const Stage& stage, const StepValues& values, Sums (&sums)[kRowTiles]) {
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float rescale = stage.rows[lane_row(r, which)].rescale;
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) sums[r].column(which, i) *= rescale;
    }
    const u32* weight_pairs = stage.rows[8 * r + lane_id() % 8].weight_pairs + lane_id() / 8 * 4;
#pragma unroll
    for (int first_tile = 0; first_tile < kTiles; first_tile += 2) {
      const Words weights = ptx::load_matrices(weight_pairs + 8 * first_tile);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int c = 0; c < kColumnTiles; ++c)
          ptx::mma_16x8x16<FP16>(sums[r].columns[c], values.operands[first_tile + i][c], weights[2 * i], weights[2 * i + 1]);
      }
    }
  }
}

__device__ __forceinline__ void sum_span(Ring& ring, int steps, int warp, Sums (&sums)[kRowTiles]) {
#pragma unroll 1
  while (true) {
    Stage& stage = ring.stage();
    stage.loaded.wait(ring.parity);
    StepValues values = load_values(stage, warp);
    stage.released.arrive();
    // The values are decoded while the weights are on their way.
#pragma unroll
    for (int i = 0; i < kTiles * kColumnTiles * 4; ++i) ptx::pin(values.operands[i / 4 / kColumnTiles][i / 4 % kColumnTiles][i % 4]);
    stage.weighted.wait(ring.parity);
    add_step(stage, values, sums);
    if (--steps == 0) break;
    stage.consumed.arrive();
    ring.advance();
  }
  Stage& last = ring.stage();
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const StepRow& row = last.rows[lane_row(i / 2, i % 2)];
    sums[i / 2].maximum[i % 2] = row.maximum;
    sums[i / 2].weight_sum[i % 2] = row.weight_sum;
  }
  last.consumed.arrive();
  ring.advance();
}

__device__ __forceinline__ void run(const Arguments& arguments, const WorkItem& first_item, int warp) {
  Ring ring;
  ptx::wait_for_previous_kernel();
  for_each_item(arguments, first_item, [&](const WorkItem& item) {
    // It takes a division, which costs nothing while the first step is on its way.
    u32 lane_out_row = arguments.output.row_number(item.kv_head, item.first_row + lane_id());
    ptx::pin(lane_out_row);
    MergedSums merged;
    int partial = item.first_partial;
    int position = first_step_start(item);
#pragma unroll 1
    while (position < item.keys.end) {
      const int end = min(span_end(position, arguments.window), item.keys.end);
      Sums span[kRowTiles];
      sum_span(ring, ceil_div(end - position, kStepTokens), warp, span);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        if (item.result == Result::kSpanPartials) {
          span[r].write_partial(arguments, item, partial, r, warp);
        } else {
          Sums sums = merged.load(r);
          sums.merge(span[r]);
          merged.store(r, sums);
        }
      }
      position = end;
      ++partial;
    }
#pragma unroll 1
    for (int r = 0; r < kRowTiles; ++r) {
      Sums sums = merged.load(r);
      if (item.result == Result::kOnePartial) sums.write_partial(arguments, item, item.first_partial, r, warp);
      if (item.result == Result::kOutput) sums.write_output(arguments.output, item, lane_out_row, r, warp);
    }
  });
}

}  // namespace kernel_routes::accumulator
