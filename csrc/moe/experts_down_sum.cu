// The experts' second GEMM and their weighted sum, for a few tokens that seldom share an expert.
//
// A block takes some outputs of one token, and each warp one of its slots. The bits are those that
// decode_experts.cu and experts_sum.cu give.
#include "expert_core.cuh"

using namespace kernel_routes;

struct Arguments {
  ExpertGemm gemm;  // With no sort. Its `out` has a row for each token.
  const float* weights;
  float scale;
};

struct Share {
  int first_row;  // In the weight, or kNone.
  float weight;
};

using Block = Core<Element, SEGMENTS, ROW_TILES, TOKENS, STAGES, true>;
static_assert(Block::kSharedBytes + sizeof(Share[SEGMENTS]) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1) experts_down_sum(const __grid_constant__ Arguments arguments) {
  const ExpertGemm& gemm = arguments.gemm;
  const int token = blockIdx.y, warp = warp_id(), first_output = blockIdx.x * Block::kRows, slot = token * gemm.routing.top_k + warp;
  // The routing was complete before the first GEMM began.
  const int expert = warp < gemm.routing.top_k ? gemm.routing.expert_of(slot) : kNone;
  const Matrix x{gemm.x.data + slot * gemm.x.stride, gemm.x.stride, 1, gemm.x.columns};
  Block block(x, 0, 0, 0, 1);
  Share share{kNone, 0};
  if (expert == kNone) {
    ptx::wait_for_previous_kernel();
  } else {
    share = {gemm.weight_row(expert, 0, first_output), read_fresh(arguments.weights + slot)};
    if (!accumulate_from(share.first_row, block, gemm)) share.weight = not_a_number();
  }
  Share* shares = reinterpret_cast<Share*>(ptx::shared_memory() + Block::kSharedBytes);
  if (lane_id() == 0) shares[warp] = share;

  block.gather(min(Block::kRows, gemm.outputs - first_output), [&](int, int offset, const float* sums) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < SEGMENTS; ++i) {
      float sum = sums[i * Block::kWarpFloats];
      if (gemm.bias && shares[i].first_row != kNone) sum += gemm.bias_of(shares[i].first_row + offset);
      total = fmaf(shares[i].weight, Element::widen(Element::round(sum)), total);
    }
    gemm.out[i64(token) * gemm.outputs + first_output + offset] = Element::round(scaled_total(total, arguments.scale));
  });
}
