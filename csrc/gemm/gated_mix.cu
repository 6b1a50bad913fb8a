// The gated residual's up projection, gate and mean. kernels/gemm/gated_gemm.py sets the macros.
//
// K is short, so it is one segment. A warp takes one stream's rows for the block's columns of the output.
#include "core.cuh"
#include "gated_residual.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;
constexpr int kStreams = SEGMENTS;
using Block = Core<Element, kStreams, ROW_TILES, TOKENS, STAGES, ALIGNED>;
static_assert(Block::kSharedBytes == SHARED_BYTES);

struct Arguments {
  Matrix lowrank, weight;
  MixOutputs outputs;
};

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1) gated_mix(const __grid_constant__ Arguments arguments) {
  const Matrix& weight = arguments.weight;
  const int hidden = arguments.outputs.hidden, row_blocks = ceil_div(hidden, Block::kRows);
  Block block(arguments.lowrank, blockIdx.x % row_blocks, blockIdx.x / row_blocks, 0, 1);
  block.accumulate<PlainReader<ALIGNED, EARLY>>(
      Matrix{weight.data + warp_id() * hidden * weight.stride, weight.stride, hidden, weight.columns});
  block.gather(hidden, [&](int token, int column, const float* gates) {
    arguments.outputs.store<Element, kStreams>(token, column, gates, Block::kWarpFloats);
  });
}
