// out = x @ weight.T + bias, from a packed or a plain weight. ops/linear_cuda.py sets the macros.
#include "core.cuh"
#include "packed.cuh"

using namespace kernel_routes;

using Block = Core<SEGMENTS, ROW_TILES, TOKENS, STAGES, ALIGNED>;
static_assert(Block::kSharedBytes == SHARED_BYTES);

struct Arguments {
  Matrix x;
  Matrix plain;
  PackedMatrix packed;
  const u16* bias;
  u16* out;
};

extern "C" __global__ void __launch_bounds__(Block::kThreads, BLOCKS) linear(const Arguments arguments) {
  Block block(arguments.x, blockIdx.x, blockIdx.y);
  if (!PACKED || !block.accumulate<PackedReader>(arguments.packed))
    block.accumulate<PlainReader<ALIGNED>>(arguments.plain);

  const int rows = arguments.plain.rows;
  block.join(rows, [&](int token, int row, float sum) {
    if (arguments.bias) sum += __uint_as_float(u32(arguments.bias[row]) << 16);
    arguments.out[i64(token) * rows + row] = ptx::round_to_bf16(sum);
  });
}
