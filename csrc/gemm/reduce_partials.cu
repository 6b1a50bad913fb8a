// The top of the tree: sums the FP32 results of splits or ranks, adds the bias and rounds.
#include "elements.cuh"
#include "segments.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

struct Arguments {
  const float* parts;  // [PARTS, count]
  const u16* bias;
  void* out;
  i64 count;
  int columns;
  int out_is_fp32;
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce_partials(const Arguments arguments) {
  const i64 first = i64(blockIdx.x) * THREADS * VALUES + threadIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  float sums[VALUES];
#pragma unroll
  for (int i = 0; i < VALUES; ++i)
    if (first + i * THREADS < arguments.count) sums[i] = sum_tree<PARTS>(arguments.parts + first + i * THREADS, arguments.count);
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    const i64 place = first + i * THREADS;
    if (place < arguments.count)
      finish<Element>(sums[i], arguments.bias, arguments.bias ? place % arguments.columns : 0, arguments.out,
                      arguments.out_is_fp32, place);
  }
}
