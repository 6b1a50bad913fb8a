// The experts' second product and their weighted sum, for a few tokens that seldom share an expert.
//
// A block takes some outputs of one token, and each warp one of its slots. The bits are those that
// experts.cu and experts_sum.cu give.
#include "expert_core.cuh"

using namespace kernel_routes;

struct Arguments {
  ExpertProduct product;  // With no sort. Its `out` has a row for each token.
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
  const ExpertProduct& product = arguments.product;
  const int token = blockIdx.y, warp = warp_id(), first_output = blockIdx.x * Block::kRows, slot = token * product.routing.top_k + warp;
  // The routing was complete before the first product began.
  const int expert = warp < product.routing.top_k ? product.routing.expert_of(slot) : kNone;
  const Matrix x{product.x.data + slot * product.x.stride, product.x.stride, 1, product.x.columns};
  Block block(x, 0, 0, 0, 1);
  Share share{kNone, 0};
  if (expert == kNone) {
    ptx::wait_for_previous_kernel();
  } else {
    share = {product.weight_row(expert, 0, first_output), read_fresh(arguments.weights + slot)};
    if (!accumulate_from(share.first_row, block, product)) share.weight = not_a_number();
  }
  Share* shares = reinterpret_cast<Share*>(ptx::shared_memory() + Block::kSharedBytes);
  if (lane_id() == 0) shares[warp] = share;

  block.gather(min(Block::kRows, product.outputs - first_output), [&](int, int offset, const float* sums) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < SEGMENTS; ++i) {
      float sum = sums[i * Block::kWarpFloats];
      if (product.bias && shares[i].first_row != kNone) sum += product.bias_of(shares[i].first_row + offset);
      total = fmaf(shares[i].weight, Element::widen(Element::round(sum)), total);
    }
    product.out[i64(token) * product.outputs + first_output + offset] = Element::round(scaled_total(total, arguments.scale));
  });
}
