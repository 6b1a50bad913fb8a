// out[token] = the sum of scale * weight * row over the token's slots, in an order that ranks can share.
//
// The experts are cut into `segments` equal ranges. Each range is summed in ascending id into one FP32
// accumulator, and a balanced tree reduces the ranges. A rank that holds whole ranges computes a subtree.
#include "elements.cuh"
#include "routing.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kValues = sizeof(Words) / sizeof(u16), kMostSegments = 8, kAtOnce = 8;

struct Arguments {
  Routing routing;  // With at most a slot for each lane.
  const float* weights;
  const Words* rows;
  void* out;
  int row_words, segments, out_is_fp32;
  float scale;
};

extern "C" __global__ void __launch_bounds__(THREADS) experts_tree(const __grid_constant__ Arguments arguments) {
  const Routing& routing = arguments.routing;
  const int token = blockIdx.x, word = blockIdx.y * THREADS + threadIdx.x, slot = token * routing.top_k + lane_id();
  const bool is_inside = word < arguments.row_words;
  // The routing was complete before the first GEMM began.
  const int expert = lane_id() < routing.top_k ? routing.expert_of(slot) : kNone;
  const int row = expert == kNone ? kNone : routing.row_of(slot);
  const float weight = expert == kNone ? 0 : arguments.scale * read_fresh(arguments.weights + slot);
  const int segment = expert * arguments.segments / routing.experts;
  const int count = __popc(__ballot_sync(kAllLanes, expert != kNone));
  int turn = 0;
  for (int lane = 0; lane < routing.top_k; ++lane) {
    const int other = __shfl_sync(kAllLanes, expert, lane);
    turn += other != kNone && (other < expert || (other == expert && lane < lane_id()));
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  float sums[kMostSegments][kValues] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    Words values[kAtOnce];
    int lanes[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      lanes[i] = max(__ffs(__ballot_sync(kAllLanes, expert != kNone && turn == first + i)) - 1, 0);
      const int its_row = __shfl_sync(kAllLanes, row, lanes[i]);
      values[i] = first + i < count && is_inside ? arguments.rows[i64(its_row) * arguments.row_words + word] : Words{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float its_weight = __uint_as_float(__shfl_sync(kAllLanes, __float_as_uint(weight), lanes[i]));
      const int its_segment = __shfl_sync(kAllLanes, segment, lanes[i]);
#pragma unroll
      for (int s = 0; s < kMostSegments; ++s) {
        if (s != its_segment || first + i >= count) continue;
#pragma unroll
        for (int j = 0; j < kValues; ++j) sums[s][j] = fmaf(its_weight, Element::widen(values[i][j / 2] >> j % 2 * 16), sums[s][j]);
      }
    }
  }
  if (!is_inside) return;
  float totals[kValues];
#pragma unroll
  for (int j = 0; j < kValues; ++j) {
    // A shard's spare segments turn -0 into 0, so every result does.
    totals[j] = ((sums[0][j] + sums[1][j]) + (sums[2][j] + sums[3][j])) + ((sums[4][j] + sums[5][j]) + (sums[6][j] + sums[7][j])) + 0.0f;
  }
  const i64 place = i64(token) * arguments.row_words + word;
  Words* out = static_cast<Words*>(arguments.out);
  const auto pair = [&](int j) { return Element::round(totals[j]) | u32(Element::round(totals[j + 1])) << 16; };
  const auto wide = [&](int j) { return __float_as_uint(totals[j]); };
  if (arguments.out_is_fp32) {
    out[2 * place] = {{wide(0), wide(1), wide(2), wide(3)}};
    out[2 * place + 1] = {{wide(4), wide(5), wide(6), wide(7)}};
  } else {
    out[place] = {{pair(0), pair(2), pair(4), pair(6)}};
  }
}
