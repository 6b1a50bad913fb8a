// Rows of logits in any type, and warp reductions over them in one fixed order.
#pragma once

#include "elements.cuh"

namespace kernel_routes {

// The same values give the same bits, whichever type holds them.
struct Logits {
  const void* data;
  i64 stride;
  int columns;

  __device__ float at(int row, int column) const {
    const i64 place = row * stride + column;
    return FP32 ? static_cast<const float*>(data)[place] : Choose<FP16, Fp16, Bf16>::widen(static_cast<const u16*>(data)[place]);
  }
};

// Reduces by a balanced tree. Every lane gets the result.
template <class Op>
__device__ inline u32 warp_reduce(u32 value, Op op) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value = op(value, __shfl_sync(kAllLanes, value, lane_id() ^ distance));
  return value;
}

__device__ inline float sum_of_lanes(float value) {
  const auto add = [](u32 a, u32 b) { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); };
  return __uint_as_float(warp_reduce(__float_as_uint(value), add));
}

__device__ inline u32 largest_of_lanes(u32 value) {
  return warp_reduce(value, [](u32 a, u32 b) { return max(a, b); });
}

// Keys rank as their values do, with NaN first and -0 equal to 0. No key is 0.
__device__ inline u32 key_of(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

}  // namespace kernel_routes
