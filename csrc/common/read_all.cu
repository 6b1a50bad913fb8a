// Reads a buffer and does nothing else: the memory floor that `kernel-routes bench` reports.
#include "ptx.cuh"

using namespace kernel_routes;

struct Arguments {
  const Words* data;
  i64 count;
};

extern "C" __global__ void __launch_bounds__(THREADS) read_all(const Arguments arguments) {
  Words* mine = reinterpret_cast<Words*>(ptx::shared_memory()) + threadIdx.x;
  const i64 first = i64(blockIdx.x) * THREADS * LOADS + threadIdx.x;
  ptx::let_next_kernel_start();
#pragma unroll
  for (int i = 0; i < LOADS; ++i)
    if (first + i * THREADS < arguments.count)
      ptx::copy_async(mine + i * THREADS, arguments.data + first + i * THREADS);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::wait_for_previous_kernel();
}
