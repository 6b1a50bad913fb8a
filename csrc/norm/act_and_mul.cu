// activation(gate) * up from rows that hold gate and then up, or with BACKWARD those rows' gradient.
#include "activations.cuh"
#include "elements.cuh"
#include "rows.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

struct Arguments {
  Rows x;
  Rows gradient;
  u16* out;  // Dense.
  int columns;  // Of the gate.
};

extern "C" __global__ void __launch_bounds__(THREADS) act_and_mul(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const int columns = arguments.columns, row_blocks = ceil_div(columns, THREADS * kChunkValues);
  const int row = blockIdx.x / row_blocks, column = (blockIdx.x % row_blocks * THREADS + threadIdx.x) * kChunkValues;
  const u16* x = arguments.x[row];
  ptx::wait_for_previous_kernel();
  if (column >= columns) return;

  Words inputs[3] = {load_chunk<ALIGNED>(x, column, columns), load_chunk<ALIGNED>(x + columns, column, columns)};
  if constexpr (BACKWARD) inputs[2] = load_chunk<ALIGNED>(arguments.gradient[row], column, columns);
  u16 outputs[3][kChunkValues];
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i)
    gated_product<Element, GELU_TANH, BACKWARD>([&](int t) { return value_at(inputs[t], i); },
                                                [&](int t) -> u16& { return outputs[t][i]; });

  constexpr int kParts = BACKWARD ? 2 : 1;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const Words chunk = chunk_of([&](int i) { return outputs[BACKWARD + part][i]; });
    store_chunk<ALIGNED>(arguments.out + (i64(row) * kParts + part) * columns, column, columns, chunk);
  }
}
