// Copies each token's activations to the rows of its slots, so that bulk copies can bring a run's.
#include "routing.cuh"

using namespace kernel_routes;

struct Arguments {
  Routing routing;
  Matrix x;
  Words* rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) experts_spread(const __grid_constant__ Arguments arguments) {
  constexpr int kValues = sizeof(Words) / sizeof(u16);
  const Routing& routing = arguments.routing;
  const int token = blockIdx.x, word = blockIdx.y * THREADS + threadIdx.x, row_words = arguments.x.columns / kValues;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const Words values = word < row_words ? reinterpret_cast<const Words*>(arguments.x.data + token * arguments.x.stride)[word] : Words{};
#pragma unroll 1
  for (int first = 0; first < routing.top_k; first += kLanes) {
    const int count = min(kLanes, routing.top_k - first);
    const int lanes_row = lane_id() < count ? routing.row_of_slot[token * routing.top_k + first + lane_id()] : kNone;
    for (int i = 0; i < count; ++i) {
      const int row = __shfl_sync(kAllLanes, lanes_row, i);
      if (row != kNone && word < row_words) arguments.rows[i64(row) * row_words + word] = values;
    }
  }
}
