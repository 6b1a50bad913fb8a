// The sum over the ROW_THREADS threads that share a row, by a balanced tree.
#pragma once

#include "segments.cuh"

namespace kernel_routes {

// The whole block must call it. `warp_sums` is shared memory, with a value for each of the block's warps.
__device__ inline float sum_over_row(float sum, float* warp_sums) {
#pragma unroll
  for (int distance = 1; distance < ROW_THREADS && distance < kLanes; distance *= 2)
    sum += __uint_as_float(__shfl_sync(kAllLanes, __float_as_uint(sum), lane_id() ^ distance));
  if constexpr (ROW_THREADS > kLanes) {
    constexpr int kWarps = ceil_div(ROW_THREADS, kLanes);
    if (lane_id() == 0) warp_sums[threadIdx.x / kLanes] = sum;
    __syncthreads();
    sum = sum_tree<kWarps>(warp_sums + threadIdx.x / ROW_THREADS * kWarps, 1);
  }
  return sum;
}

}  // namespace kernel_routes
