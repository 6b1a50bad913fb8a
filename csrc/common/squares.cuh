// A warp's sums for 16 tokens and 16 outputs, as two mma.m16n8k16 leave them side by side.
// A lane has 8: sum i is of token square_row(i) and output square_column(i).
#pragma once

#include "elements.cuh"

namespace kernel_routes {

constexpr int kSquareSide = 16, kSquareSums = 8;

__device__ inline int square_row(int i) { return i / 2 % 2 * 8 + lane_id() / 4; }
__device__ inline int square_column(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// One step. `weights` holds outputs 0 to 7 in its first two words.
template <class Element>
__device__ __forceinline__ void add_to_square(float* sums, const Words& x, const Words& weights) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    ptx::mma_16x8x16<Element::kIsFp16>(reinterpret_cast<float(&)[4]>(sums[4 * half]), x, weights[2 * half], weights[2 * half + 1]);
}

// Adds bias_of(column) to kCount squares that lie one below the other.
template <int kCount, class Bias>
__device__ __forceinline__ void add_bias(float* sums, Bias bias_of) {
  const float bias[2][2] = {{bias_of(square_column(0)), bias_of(square_column(1))}, {bias_of(square_column(4)), bias_of(square_column(5))}};
#pragma unroll
  for (int i = 0; i < kCount * kSquareSums; ++i) sums[i] += bias[i / 4 % 2][i % 2];
}

// A dense matrix, from a square's first value on.
template <class Value>
struct Corner {
  Value* first;
  int stride;
  int rows_left;
  int columns_left;

  template <class Values>
  __device__ void store(int row, int column, Values values) const {
    if (row < rows_left && column < columns_left) *reinterpret_cast<Values*>(first + i64(row) * stride + column) = values;
  }
};

struct alignas(8) WordPair {
  u32 first, second;
};

// Stores kCount squares that lie one below the other, as FP32 or rounded. kInFours says that a row is a
// multiple of four values: each store then fills whole sectors.
template <class Element, int kCount, bool kInFours, class Value>
__device__ __forceinline__ void store_squares(const float* sums, const Corner<Value>& out) {
  constexpr bool kRounds = sizeof(Value) == sizeof(u16);
  const bool is_odd = lane_id() % 2;
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    const float* left = sums + i / 2 * kSquareSums + i % 2 * 2;
    const float* right = left + 4;
    const int row = 8 * i + square_row(0);
    if constexpr (!kInFours) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int place = j / 2 * 4 + j % 2;
        if constexpr (kRounds)
          out.store(row, square_column(place), Element::round(left[place]));
        else
          out.store(row, square_column(place), left[place]);
      }
    } else if constexpr (kRounds) {
      // Neighbours trade a pair, so that the even lane has four of the left half and the odd one four of the right.
      const u32 own[2] = {Element::round_pair(left[0], left[1]), Element::round_pair(right[0], right[1])};
      const u32 traded = __shfl_sync(kAllLanes, is_odd ? own[0] : own[1], lane_id() ^ 1);
      out.store(row, is_odd * 8 + (lane_id() & 2) * 2, WordPair{is_odd ? traded : own[0], is_odd ? own[1] : traded});
    } else {
      out.store(row, square_column(0), WordPair{__float_as_uint(left[0]), __float_as_uint(left[1])});
      out.store(row, square_column(4), WordPair{__float_as_uint(right[0]), __float_as_uint(right[1])});
    }
  }
}

}  // namespace kernel_routes
