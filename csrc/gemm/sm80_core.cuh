// The GEMM for many tokens on a weight in any format, with mma.sync and cp.async: from sm_80 on.
//
// Each warp streams kRowTiles row tiles through readers of its own, as core.cuh describes them, decodes each
// weight once, and multiplies it by all of the block's tokens. Only the activations are shared.
// A sum walks whole tiles in ascending steps into one FP32 accumulator, and so has the bits of core.cuh's.
#pragma once

#include "dense.cuh"
#include "squares.cuh"

namespace kernel_routes {

// Up to kTokens rows of an aligned matrix, which the whole block copies a tile at a time. Columns past its end read as
// zero. Lines past the last token keep what they held, which reaches only outputs that nobody stores.
template <int kTokens, int kThreads>
class SharedActivations {
  static constexpr int kPassLines = kThreads / kLineChunks, kPasses = kTokens / kPassLines;
  static_assert(kPasses * kPassLines == kTokens && kPassLines % kLineChunks == 0);

 public:
  static constexpr int kSlotBytes = kTokens * kLineBytes;

  // row_of(token) is its row of x.
  template <class RowOf>
  __device__ SharedActivations(const Matrix& x, int tokens, RowOf row_of)
      : first_(reinterpret_cast<const Words*>(x.data) + chunk()), lines_left_(tokens - line()), columns_left_(x.columns - chunk() * kChunkValues) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      starts_[pass] = u32(row_of(min(pass * kPassLines + line(), tokens - 1))) * u32(x.stride / kChunkValues);
  }

  __device__ void fetch(char* slot, int tile) const {
    const Words* source = first_ + tile * kLineChunks;
    const bool exists = tile * kTileColumns < columns_left_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (pass * kPassLines < lines_left_)
        ptx::copy_async(slot + pass * kPassLines * kLineBytes + swizzled(line(), chunk()), source + starts_[pass], exists);
  }

  // 16 tokens of one step, as the left operand.
  __device__ static Words read(const char* slot, int square, int step) {
    return ptx::load_matrices(slot + square * kSquareSide * kLineBytes + (swizzled(lane_id() % 16, lane_id() / 16) ^ step * 2 * sizeof(Words)));
  }

 private:
  __device__ static int line() { return threadIdx.x / kLineChunks; }
  __device__ static int chunk() { return threadIdx.x % kLineChunks; }

  const Words* first_;
  int lines_left_, columns_left_;
  u32 starts_[kPasses];  // In chunks.
};

// kStages tiles are in flight. Tokens are multiplied in slices of kSlice, and a slice past the last token is skipped.
template <class Element, class Reader, int kWarps, int kRowTiles, int kTokens, int kStages, int kSlice = kTokens>
class Sm80Core {
 public:
  static constexpr int kThreads = kWarps * kLanes;
  using Inputs = SharedActivations<kTokens, kThreads>;
  // A row tile's squares lie together, in the order of their tokens.
  static constexpr int kSquares = kTokens / kSquareSide, kTileSums = kSquares * kSquareSums, kSums = kRowTiles * kTileSums;

 private:
  static constexpr int kSlotBytes = kTileRows * kLineBytes;
  static_assert(Reader::kSlotBytes <= kSlotBytes && kTokens % kSlice == 0);
  // Weights leave their slot for registers at once. Activations stay while they are multiplied, so they have one more.
  static constexpr int kInputBytes = (kStages + 1) * Inputs::kSlotBytes, kStageBytes = kWarps * kRowTiles * kSlotBytes;

 public:
  static constexpr int kSharedBytes = kInputBytes + kStages * kStageBytes;

  // Starts to walk these column tiles. row_tile_of(r) is the place in the weight of this warp's r-th row tile.
  template <class Weight, class RowTileOf>
  __device__ Sm80Core(const Inputs& x, int tokens, const Weight& weight, RowTileOf row_tile_of, Range tiles)
      : x_(x), tokens_(tokens), first_tile_(tiles.begin), tiles_(tiles.end - tiles.begin), warp_(warp_id()) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) readers_[r] = Reader(weight, row_tile_of(r), tiles);
    // Weights go first where they may: the previous kernel is still running.
    if constexpr (Reader::kConstant) {
#pragma unroll 1
      for (int tile = 0; tile < min(kStages, tiles_); ++tile) fetch_weights(tile);
    }
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll 1
    for (int tile = 0; tile < kStages; ++tile) {
      if (tile < tiles_) {
        if constexpr (!Reader::kConstant) fetch_weights(tile);
        fetch_the_rest(tile, tile, tile);
      }
      ptx::commit_copies();
    }
  }

  // If this is false, the sums are garbage.
  __device__ bool has_weight() const { return readers_[0].is_usable(); }

  // Sums the walk's next `count` tiles, or as many as are left.
  __device__ __forceinline__ void sum(float (&sums)[kSums], int count) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0;
#pragma unroll 1
    for (const int end = min(tile_ + count, tiles_); tile_ < end; ++tile_) {
      ptx::wait_for_copies<kStages - 1>();
      __syncthreads();
      typename Reader::Tile weights[kRowTiles];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) weights[r] = readers_[r].read(weight_slot(stage_, r), tile_);
      __syncwarp();
      if (tile_ + kStages < tiles_) {
        fetch_weights(stage_);
        fetch_the_rest(stage_, input_stage_ == 0 ? kStages : input_stage_ - 1, tile_ + kStages);
      }
      ptx::commit_copies();
      multiply(sums, weights, input_slot(input_stage_));
      stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
      input_stage_ = input_stage_ == kStages ? 0 : input_stage_ + 1;
    }
  }

 private:
  __device__ static char* input_slot(int stage) { return ptx::shared_memory() + stage * Inputs::kSlotBytes; }

  __device__ char* weight_slot(int stage, int r) const {
    return ptx::shared_memory() + kInputBytes + stage * kStageBytes + (warp_ * kRowTiles + r) * kSlotBytes;
  }

  __device__ __forceinline__ void fetch_weights(int stage) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) readers_[r].fetch(weight_slot(stage, r));
  }

  __device__ __forceinline__ void fetch_the_rest(int stage, int input_stage, int tile) {
    x_.fetch(input_slot(input_stage), first_tile_ + tile);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) readers_[r].fetch_patches(weight_slot(stage, r), tile);
  }

  __device__ __forceinline__ void multiply(float (&sums)[kSums], const typename Reader::Tile (&weights)[kRowTiles], const char* x) const {
    // A left operand of 16 rows is two right operands of 8, with its middle words exchanged.
    Words operands[kTileSteps][kRowTiles];
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const Words left = readers_[r].decode(weights[r], step);
        operands[step][r] = {{left[0], left[2], left[1], left[3]}};
      }
#pragma unroll
    for (int first = 0; first < kTokens; first += kSlice) {
      if (first > 0 && first >= tokens_) break;
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step)
#pragma unroll
        for (int square = first / kSquareSide; square < (first + kSlice) / kSquareSide; ++square) {
          const Words inputs = Inputs::read(x, square, step);
#pragma unroll
          for (int r = 0; r < kRowTiles; ++r) add_to_square<Element>(sums + r * kTileSums + square * kSquareSums, inputs, operands[step][r]);
        }
    }
  }

  Inputs x_;
  Reader readers_[kRowTiles];
  int tokens_, first_tile_, tiles_, warp_;
  int tile_ = 0, stage_ = 0, input_stage_ = 0;  // The next to multiply.
};

}  // namespace kernel_routes
