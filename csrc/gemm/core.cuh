// The small-batch GEMM, and with it the project's order of summation.
//
// K is cut into kSegments equal runs of whole steps. One warp walks one segment in ascending steps
// into one FP32 accumulator per output, and a balanced tree reduces the segments. Nothing else here
// (tokens, rows or stages per block, the weight's format) can change a bit of the result.
//
// A weight reader streams 16 rows:
//   Reader(weight, row_tile, tiles)
//   kConstant                  whether the weight may be read while the previous kernel still runs
//   fetch(slot)                start copying the next tile into kSlotBytes of shared memory
//   fetch_patches(slot, tile)  the same for what can be found only by a load from memory
//   is_usable()                false if this copy of the weight is out of date
//   read(slot, tile)           move an arrived tile to registers
//   decode(tile, step)         the lane's share of that step's 16 x 16 operand
#pragma once

#include "accumulators.cuh"
#include "dense.cuh"
#include "segments.cuh"

namespace kernel_routes {

template <class Element, int kSegments, int kRowTiles, int kTokens, int kStages, bool kAligned,
          class Inputs = Activations<kTokens, kAligned>>
class Core {
  using Source = typename Inputs::Source;
  static constexpr int kGroups = kTokens / 8;
  static constexpr int kSlotBytes = PlainReader<kAligned>::kSlotBytes;
  static constexpr int kStageBytes = kRowTiles * kSlotBytes + Inputs::kSlotBytes;
  static constexpr int kWarpBytes = kStages * kStageBytes;

 public:
  static constexpr int kRows = kRowTiles * kTileRows;
  static constexpr int kThreads = kSegments * kLanes;
  static constexpr int kSharedBytes = kSegments * kWarpBytes;
  static constexpr int kWarpFloats = kWarpBytes / sizeof(float);

  // This warp walks one of K's `segments`. By default, the block's warps walk them all.
  __device__ Core(const Source& x, int row_block, int token_block, int segment = -1, int segments = kSegments)
      : x_(x),
        first_row_(row_block * kRows),
        first_token_(token_block * kTokens),
        tokens_(min(kTokens, x.rows - first_token_)) {
    const int warp = warp_id();
    const int all_steps = ceil_div(x.columns, kStepColumns);
    const int segment_steps = ceil_div(all_steps, segments);
    const int begin = (segment < 0 ? warp : segment) * segment_steps, end = min(begin + segment_steps, all_steps);
    first_tile_ = begin / kTileSteps;
    steps_ = {begin - first_tile_ * kTileSteps, end - first_tile_ * kTileSteps};
    tiles_ = begin < end ? ceil_div(steps_.end, kTileSteps) : 0;
    ring_ = ptx::shared_memory() + warp * kWarpBytes;
  }

  // Sums this warp's segment, unless the weight is unusable. Warps share nothing until the reduction,
  // so each runs its own ring of kStages tiles.
  template <class Reader, class Weight>
  __device__ bool accumulate(const Weight& weight) {
    return accumulate<Reader>(weight, [&](int r) { return first_row_ / kTileRows + r; });
  }

  // row_tile_of(r) is the place in the weight of the block's r-th row tile.
  template <class Reader, class Weight, class RowTileOf>
  __device__ bool accumulate(const Weight& weight, RowTileOf row_tile_of) {
    static_assert(Reader::kSlotBytes <= kSlotBytes);
    Reader readers[kRowTiles];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) readers[r] = Reader(weight, row_tile_of(r), {first_tile_, first_tile_ + tiles_});
    Inputs x(x_, first_token_, first_tile_);

    const auto fetch_weights = [&](int stage) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) readers[r].fetch(slot(stage, r));
    };
    const auto fetch_patches = [&](int stage, int tile) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) readers[r].fetch_patches(slot(stage, r), tile);
    };

    // Weights go first where they may: the previous kernel is still running.
    const int filled = min(kStages, tiles_);
    if constexpr (Reader::kConstant) {
#pragma unroll 1
      for (int stage = 0; stage < filled; ++stage) fetch_weights(stage);
    }
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage < filled) {
        if constexpr (!Reader::kConstant) fetch_weights(stage);
        x.fetch(slot(stage, kRowTiles));
        fetch_patches(stage, stage);
      }
      ptx::commit_copies();
    }
    if (!readers[0].is_usable()) {
      ptx::wait_for_copies<0>();
      __syncwarp();
      return false;
    }

    int stage = 0;
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile) {
      ptx::wait_for_copies<kStages - 1>();
      __syncwarp();
      typename Reader::Tile weights[kRowTiles];
      Words inputs[kGroups][2];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) weights[r] = readers[r].read(slot(stage, r), tile);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) inputs[i / 2][i % 2] = x.read(slot(stage, kRowTiles), i / 2, i % 2);
      __syncwarp();

      // The stage is in registers, so its refill overlaps the arithmetic.
      if (tile + kStages < tiles_) {
        fetch_weights(stage);
        x.fetch(slot(stage, kRowTiles));
        fetch_patches(stage, tile + kStages);
      }
      ptx::commit_copies();
      stage = stage + 1 == kStages ? 0 : stage + 1;

      // A segment may begin or end inside a tile.
      const Range steps{steps_.begin - tile * kTileSteps, steps_.end - tile * kTileSteps};
      if (steps.begin <= 0 && steps.end >= kTileSteps)
        multiply(readers, weights, inputs, {0, kTileSteps});
      else
        multiply(readers, weights, inputs, steps);
    }
    return true;
  }

  // Reduces the segments and calls store(token, row, sum) once for each output of the block.
  template <class Store>
  __device__ void reduce(int rows, Store store) const {
    gather(rows, [&](int token, int row, const float* sums) { store(token, row, sum_tree<kSegments>(sums, kWarpFloats)); });
  }

  // The same with the warps' sums apart: visit(token, row, sums), where they lie kWarpFloats apart.
  template <class Visit>
  __device__ void gather(int rows, Visit visit) const {
    // A warp's partial sums replace its drained ring. The padding spreads them over the banks.
    constexpr int kPitch = kRows + 4;
    static_assert(kTokens * kPitch <= kWarpFloats);
    float* partial = reinterpret_cast<float*>(ring_);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r)
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        sums_[r][group].for_each([&](int token, int row, float sum) {
          partial[(8 * group + token) * kPitch + kTileRows * r + row] = sum;
        });
    __syncthreads();

    const float* partials = reinterpret_cast<const float*>(ptx::shared_memory());
#pragma unroll 1
    for (int i = threadIdx.x; i < tokens_ * kRows; i += kThreads) {
      const int token = i / kRows, row = i % kRows;
      if (first_row_ + row < rows) visit(first_token_ + token, first_row_ + row, partials + token * kPitch + row);
    }
  }

 private:
  // A stage holds one slot for each row tile, then the activations.
  __device__ char* slot(int stage, int index) const { return ring_ + stage * kStageBytes + index * kSlotBytes; }

  template <class Reader>
  __device__ void multiply(const Reader (&readers)[kRowTiles], const typename Reader::Tile (&weights)[kRowTiles],
                           const Words (&inputs)[kGroups][2], Range steps) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (step < steps.begin || step >= steps.end) continue;
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const Words operand = readers[r].decode(weights[r], step);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const Words& pair = inputs[group][step / 2];
          sums_[r][group].add(operand, pair[step % 2 * 2], pair[step % 2 * 2 + 1]);
        }
      }
    }
  }

  const Source& x_;
  int first_row_;
  int first_token_;
  int tokens_;
  Range steps_;  // Counted, like tiles, from the segment's first tile.
  int first_tile_;
  int tiles_;
  char* ring_;
  Sums<Element> sums_[kRowTiles][kGroups];
};

}  // namespace kernel_routes
