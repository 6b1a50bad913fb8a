// out = x @ weight.T + bias from a stored weight, for more tokens than decode_gemm.cu takes. kernels/gemm/sm80_packed_gemm.py sets the macros.
//
// A segment is whole tiles. With the segments of core.cuh, the result has its bits.
#include "bands.cuh"
#include "reader.cuh"
#include "segments.cuh"
#include "sm80_core.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;
using Block = Sm80Core<Element, StoredReader<Element>, WARPS, ROW_TILES, TOKENS, STAGES>;
static_assert(Block::kSharedBytes == SHARED_BYTES);

struct Arguments {
  Matrix x;
  StoredMatrix weight;
  Gemm gemm;
  int out_is_fp32;
  const u16* bias;
  void* out;  // A matrix for each split. Its rows are a multiple of four values.
};

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1) sm80_packed_gemm(const __grid_constant__ Arguments arguments) {
  const Gemm& gemm = arguments.gemm;
  const int rows = gemm.columns, split = blockIdx.y;
  const Place place = place_in_bands<8>(blockIdx.x, ceil_div(gemm.rows, TOKENS), ceil_div(rows, WARPS * ROW_TILES * kTileRows));
  const int first_token = place.row * TOKENS, tokens = min(TOKENS, gemm.rows - first_token);
  const int first_row_tile = (place.column * WARPS + warp_id()) * ROW_TILES;
  const int segment_tiles = gemm.segment_depth / kTileColumns, first_tile = split * SEGMENTS * segment_tiles;

  const Block::Inputs x(arguments.x, tokens, [&](int token) { return first_token + token; });
  const Range tiles{first_tile, min(first_tile + SEGMENTS * segment_tiles, arguments.weight.column_tiles)};
  Block block(x, tokens, arguments.weight, [&](int r) { return first_row_tile + r; }, tiles);
  float sums[Block::kSums];
  loop_tree<SEGMENTS>(sums, 0, [&](float (&leaf)[Block::kSums], int) { block.sum(leaf, segment_tiles); });

  const bool has_weight = block.has_weight();
#pragma unroll
  for (int r = 0; r < ROW_TILES; ++r) {
    const int row = (first_row_tile + r) * kTileRows;
    float* own = sums + r * Block::kTileSums;
    if (arguments.bias || !has_weight)
      add_bias<Block::kSquares>(own, [&](int i) {
        return has_weight ? Element::widen(arguments.bias[min(row + i, rows - 1)]) : __uint_as_float(0x7fffffff);
      });
    const i64 first = (i64(split) * gemm.rows + first_token) * rows + row;
    if (arguments.out_is_fp32)
      store_squares<Element, Block::kSquares, true>(own, Corner<float>{static_cast<float*>(arguments.out) + first, rows, tokens, rows - row});
    else
      store_squares<Element, Block::kSquares, true>(own, Corner<u16>{static_cast<u16*>(arguments.out) + first, rows, tokens, rows - row});
  }
}
