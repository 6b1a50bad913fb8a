// silu(gate) * up, rounded where Transformers rounds, or with BACKWARD its two gradients.
#include "activations.cuh"
#include "elements.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kInputs = BACKWARD ? 3 : 2;   // gate, up, the output's gradient
constexpr int kOutputs = BACKWARD ? 3 : 1;  // the output, gate's gradient, up's gradient

// Dense, and aligned to 16 bytes.
struct Arguments {
  const u16* inputs[3];
  u16* outputs[3];
  i64 count;
};

struct alignas(16) Chunk {
  u16 values[VALUES];
};

extern "C" __global__ void __launch_bounds__(THREADS) gated_silu(const __grid_constant__ Arguments arguments) {
  const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * VALUES;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (first + VALUES > arguments.count) {
    for (i64 i = first; i < arguments.count; ++i)
      gated_product<Element, false, BACKWARD>([&](int t) { return arguments.inputs[t][i]; },
                                              [&](int t) -> u16& { return arguments.outputs[t][i]; });
    return;
  }
  Chunk inputs[kInputs], outputs[kOutputs];
#pragma unroll
  for (int t = 0; t < kInputs; ++t) inputs[t] = *reinterpret_cast<const Chunk*>(arguments.inputs[t] + first);
#pragma unroll
  for (int i = 0; i < VALUES; ++i)
    gated_product<Element, false, BACKWARD>([&](int t) { return inputs[t].values[i]; },
                                            [&](int t) -> u16& { return outputs[t].values[i]; });
#pragma unroll
  for (int t = 0; t < kOutputs; ++t) *reinterpret_cast<Chunk*>(arguments.outputs[t] + first) = outputs[t];
}
