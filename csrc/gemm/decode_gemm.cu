// out = x @ weight.T + bias, for several weights in one launch. kernels/gemm/decode_gemm.py sets the macros.
#include "core.cuh"
#include "reader.cuh"
#include "stored.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;
using Block = Core<Element, SEGMENTS, ROW_TILES, TOKENS, STAGES, ALIGNED>;
static_assert(Block::kSharedBytes == SHARED_BYTES);

// A weight comes plain, stored, or both: then the stored one is read while it is current.
struct Projection {
  Matrix plain;
  StoredMatrix stored;
  void* out;
  int out_is_fp32;
  int first_block;
};

struct Arguments {
  Matrix x;
  const u16* bias;
  Projection projections[PROJECTIONS];
};

extern "C" __global__ void __launch_bounds__(Block::kThreads, BLOCKS)
    decode_gemm(const __grid_constant__ Arguments arguments) {
  int which = 0;
#pragma unroll
  for (int i = 1; i < PROJECTIONS; ++i) which += blockIdx.x >= arguments.projections[i].first_block;
  const Projection& p = arguments.projections[which];

  Block block(arguments.x, blockIdx.x - p.first_block, blockIdx.y);
  bool has_weight = false;
#if FORMAT
  has_weight = p.stored.header && block.accumulate<StoredReader<Element>>(p.stored);
#endif
  if (!has_weight && p.plain.data) has_weight = block.accumulate<PlainReader<ALIGNED, EARLY>>(p.plain);

  block.reduce(p.plain.rows, [&](int token, int row, float sum) {
    if (!has_weight) sum = __uint_as_float(0x7fffffff);  // A half-written weight with no unpacked copy.
    finish<Element>(sum, arguments.bias, row, p.out, p.out_is_fp32, i64(token) * p.plain.rows + row);
  });
}
