// Streams tiles of an ordinary matrix through shared memory: activations and plain weights.
#pragma once

#include "boxes.cuh"

namespace kernel_routes {

// kRows rows of a matrix, a tile at a time. Columns past the matrix's end read as zero. Rows past
// its end are never fetched: what the slot holds there reaches only outputs that nobody stores.
// kAligned says that every row starts and ends on a 16-byte boundary.
template <int kRows, bool kAligned>
class DenseRows {
 public:
  static constexpr int kSlotBytes = kRows * kLineBytes;

  DenseRows() = default;
  __device__ DenseRows(const Matrix& matrix, int first_row, int first_tile) {
    const int row = first_row + lane_id() / kLineChunks;
    const int column = first_tile * kTileColumns + lane_id() % kLineChunks * kChunkValues;
    next_ = matrix.data + row * matrix.stride + column;
    pass_stride_ = kPassRows * matrix.stride;
    rows_left_ = matrix.rows - row;
    columns_left_ = matrix.columns - column;
  }

  __device__ void fetch(char* slot) {
#pragma unroll
    for (int pass = 0; pass < kRows / kPassRows; ++pass) {
      char* chunk = slot + swizzled(pass * kPassRows + lane_id() / kLineChunks, lane_id() % kLineChunks);
      if (pass * kPassRows < rows_left_) copy_chunk<kAligned>(chunk, next_ + pass * pass_stride_, columns_left_);
    }
    next_ += kTileColumns;
    columns_left_ -= kTileColumns;
  }

 protected:
  // Four 8 x 8 matrices, side by side or, with kHeight 2, in two columns of two.
  template <int kHeight>
  __device__ static Words load_matrices(const char* slot, int first_row, int first_chunk) {
    const auto row_of = [&](int i) {
      return slot + swizzled(first_row + i % (8 * kHeight), first_chunk + i / (8 * kHeight));
    };
    if constexpr (kVariant >= 75) return ptx::load_matrices(row_of(lane_id()));
    Words out;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = reinterpret_cast<const u32*>(row_of(8 * i + operand_lane() / 4))[operand_lane() % 4];
    return out;
  }

 private:
  static constexpr int kPassRows = kLanes / kLineChunks;

  // These all count from this lane's next chunk.
  const u16* next_;
  i64 pass_stride_;
  int rows_left_;
  int columns_left_;
};

// Tokens are the tensor cores' narrow operand, in groups of eight.
template <int kTokens, bool kAligned>
struct Activations : DenseRows<kTokens, kAligned> {
  using Source = Matrix;
  using DenseRows<kTokens, kAligned>::DenseRows;

  // The operands of steps 2 * half and 2 * half + 1, two words each.
  __device__ Words read(const char* slot, int group, int half) const {
    return this->template load_matrices<1>(slot, 8 * group, 4 * half);
  }
};

// A weight reader, as core.cuh describes, for weights as the checkpoint holds them.
template <bool kAligned, bool kIsConstant = false>
struct PlainReader : DenseRows<kTileRows, kAligned> {
  static constexpr bool kConstant = kIsConstant;
  struct Tile {
    Words steps[kTileSteps];
  };

  PlainReader() = default;
  __device__ PlainReader(const Matrix& weight, int row_tile, Range tiles)
      : DenseRows<kTileRows, kAligned>(weight, row_tile * kTileRows, tiles.begin) {}

  __device__ bool is_usable() const { return true; }
  __device__ void fetch_patches(char*, int) {}

  __device__ Tile read(const char* slot, int) const {
    Tile tile;
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) tile.steps[step] = this->template load_matrices<2>(slot, 0, 2 * step);
    return tile;
  }

  __device__ Words decode(const Tile& tile, int step) const { return tile.steps[step]; }
};

}  // namespace kernel_routes
