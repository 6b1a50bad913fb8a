// A row's largest logit, and the log of the sum of exp(logit - largest), by one block.
//
// Thread t sums columns t, t + THREADS and so on. A balanced tree reduces the threads.
#include "logits.cuh"

using namespace kernel_routes;

static_assert(THREADS == kLanes * kLanes);

struct Arguments {
  Logits logits;
  float* out;  // [rows, 2]
};

// Each lane gets one warp's value.
template <class T>
__device__ T across_warps(T value, T* shared) {
  if (lane_id() == 0) shared[threadIdx.x / kLanes] = value;
  __syncthreads();
  return shared[lane_id()];
}

extern "C" __global__ void __launch_bounds__(THREADS) logsumexp(const __grid_constant__ Arguments arguments) {
  const Logits& logits = arguments.logits;
  const int row = blockIdx.x;
  u32* keys = reinterpret_cast<u32*>(ptx::shared_memory());
  float* sums = reinterpret_cast<float*>(keys + kLanes);
  ptx::wait_for_previous_kernel();

  u32 key = 0;
#pragma unroll 8
  for (int column = threadIdx.x; column < logits.columns; column += THREADS) key = max(key, key_of(logits.at(row, column)));
  const float largest = value_of(largest_of_lanes(across_warps(largest_of_lanes(key), keys)));

  float sum = 0;
#pragma unroll 8
  for (int column = threadIdx.x; column < logits.columns; column += THREADS) sum += expf(logits.at(row, column) - largest);
  sum = sum_of_lanes(across_warps(sum_of_lanes(sum), sums));
  if (threadIdx.x == 0) arguments.out[2 * i64(row)] = largest, arguments.out[2 * i64(row) + 1] = logf(sum);
}
