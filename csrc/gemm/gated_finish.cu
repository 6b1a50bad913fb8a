// Finishes either of the gated residual's GEMMs from the FP32 sums of a large-batch kernel.
#include "gated_residual.cuh"
#include "segments.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

struct Arguments {
  const float* sums;  // [PARTS, tokens, columns] for down, and [tokens, PARTS, columns] for MIX.
  int tokens;
  int columns;
  DownOutputs down;
  MixOutputs mix;
};

extern "C" __global__ void __launch_bounds__(THREADS) gated_finish(const __grid_constant__ Arguments arguments) {
  const int columns = arguments.columns, column = blockIdx.y * THREADS + threadIdx.x;
  const i64 token = blockIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (column >= columns) return;
  if constexpr (MIX)
    arguments.mix.store<Element, PARTS>(token, column, arguments.sums + token * PARTS * columns + column, columns);
  else
    arguments.down.store<Element>(
        token, column, sum_tree<MIX ? 1 : PARTS>(arguments.sums + token * columns + column, i64(arguments.tokens) * columns));
}
