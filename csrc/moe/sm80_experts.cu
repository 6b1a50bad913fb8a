// One of the experts' two GEMMs from sm_80 on, for runs of up to TOKENS rows. The slots are sorted.
//
// A warp takes a row tile of each half, so a lane has the gate and the up of the same outputs.
#include "bands.cuh"
#include "expert_gemm.cuh"
#include "reader.cuh"
#include "sm80_core.cuh"

using namespace kernel_routes;

using Arguments = ExpertGemm;

#if FORMAT
using Reader = StoredReader<Element>;
__device__ inline const StoredMatrix& weight_of(const ExpertGemm& gemm) { return gemm.stored; }
#else
using Reader = PlainReader<true>;
__device__ inline const Matrix& weight_of(const ExpertGemm& gemm) { return gemm.plain; }
#endif

constexpr int kHalfRows = WARPS * kTileRows, kSlice = 32;
using Block = Sm80Core<Element, Reader, WARPS, 2, TOKENS, STAGES, kSlice>;
static_assert(Block::kSharedBytes == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1) sm80_experts(const __grid_constant__ Arguments gemm) {
  // The second GEMM starts after the first has waited. It knows its expert, and can fetch weights early.
  if constexpr (kGated) ptx::wait_for_previous_kernel();
  const int blocks = gemm.blocks_of_a_run<kHalfRows>();
  const Place place = place_in_bands<8>(blockIdx.x, gridDim.x / blocks, blocks);
  const Run run = gemm.routing.run(place.row);
  const int tokens = __shfl_sync(kAllLanes, run.rows, 0);  // So the compiler knows that the warp branches as one.
  if (!tokens) return ptx::wait_for_previous_kernel();

  const int warp = warp_id();
  const auto first_output = [&](int half) { return gemm.first_output<kHalfRows>(place.column, half) + warp * kTileRows; };
  const auto first_row = [&](int half) { return gemm.weight_row(run.expert, half, first_output(half)); };
  const Block::Inputs x(gemm.x, tokens, [&](int token) { return gemm.row_of_x(run.first_row + token); });
  Block block(x, tokens, weight_of(gemm), [&](int half) { return first_row(half) / kTileRows; },
              {0, ceil_div(gemm.x.columns, kTileColumns)});
  float sums[Block::kSums];
  block.sum(sums, ceil_div(gemm.x.columns, kTileColumns));

  const bool has_weight = block.has_weight();
#pragma unroll
  for (int half = 0; half < 2; ++half)
    if ((gemm.bias || !has_weight) && first_output(half) < gemm.outputs)
      add_bias<Block::kSquares>(sums + half * Block::kTileSums,
                                [&](int i) { return has_weight ? gemm.bias_of(first_row(half) + i) : not_a_number(); });
#pragma unroll
  for (int first = 0; first < TOKENS; first += kSlice) {
    if (first >= tokens) break;
    constexpr int kSquares = kSlice / kSquareSide;
    float* own = sums + first / kSquareSide * kSquareSums;
    if constexpr (kGated) {
#pragma unroll
      for (int i = 0; i < kSquares * kSquareSums; ++i) own[i] = gemm.activate(own[i], own[Block::kTileSums + i]);
    }
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half) {
      u16* out = gemm.out + i64(run.first_row + first) * gemm.outputs + first_output(half);
      store_squares<Element, kSquares, true>(own + half * Block::kTileSums,
                                             Corner<u16>{out, gemm.outputs, tokens - first, gemm.outputs - first_output(half)});
    }
  }
}
