// out[token] = scale * the sum of weight * row over the token's slots, in their order and in FP32.
#include "elements.cuh"
#include "routing.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kValues = sizeof(Words) / sizeof(u16), kAtOnce = 8;

struct Arguments {
  Routing routing;
  const float* weights;
  const Words* rows;
  Words* out;
  int row_words;
  float scale;
};

extern "C" __global__ void __launch_bounds__(THREADS) experts_sum(const __grid_constant__ Arguments arguments) {
  const Routing& routing = arguments.routing;
  const int token = blockIdx.x, word = blockIdx.y * THREADS + threadIdx.x;
  const bool is_inside = word < arguments.row_words;
  float sums[kValues] = {};
#pragma unroll 1
  for (int first = 0; first < routing.top_k; first += kAtOnce) {
    // The routing was complete before the first GEMM began.
    const int choice = first + lane_id(), slot = token * routing.top_k + choice;
    const bool has_slot = lane_id() < kAtOnce && choice < routing.top_k;
    const int lanes_row = has_slot ? routing.row_of(slot) : kNone;
    const float lanes_weight = has_slot ? read_fresh(arguments.weights + slot) : 0;
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    Words values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = __shfl_sync(kAllLanes, lanes_row, i);
      values[i] = row != kNone && is_inside ? arguments.rows[i64(row) * arguments.row_words + word] : Words{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      // A slot with no expert may have any weight, even NaN.
      const float weight = __uint_as_float(__shfl_sync(kAllLanes, lanes_row == kNone ? 0 : __float_as_uint(lanes_weight), i));
#pragma unroll
      for (int j = 0; j < kValues; ++j) sums[j] = fmaf(weight, Element::widen(values[i][j / 2] >> j % 2 * 16), sums[j]);
    }
  }
  const auto rounded = [&](int j) -> u32 { return Element::round(scaled_total(sums[j], arguments.scale)); };
  Words out;
#pragma unroll
  for (int j = 0; j < kValues; j += 2) out[j / 2] = rounded(j) | rounded(j + 1) << 16;
  if (is_inside) arguments.out[i64(token) * arguments.row_words + word] = out;
}
