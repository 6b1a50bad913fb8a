// A token's top k experts and their softmax weights, by one warp. Of two equal logits, the lower expert wins.
#include "choosing.cuh"

using namespace kernel_routes;

struct Arguments {
  Logits logits;  // At most VALUES for each lane.
  float* weights;
  int* ids;
  int top_k;  // At most one for each lane.
  int renormalizes;
};

extern "C" __global__ void __launch_bounds__(kLanes) experts_route(const __grid_constant__ Arguments arguments) {
  const int token = blockIdx.x, experts = arguments.logits.columns;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  float logits[VALUES];
  u32 keys[VALUES];
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    const int expert = i * kLanes + lane_id();
    logits[i] = expert < experts ? arguments.logits.at(token, expert) : 0;
    keys[i] = expert < experts ? key_of(logits[i]) : 0;
  }

  float largest = 0, share = 0;  // Lane i keeps choice i.
  int id = 0;
#pragma unroll 1
  for (int choice = 0; choice < arguments.top_k; ++choice) {
    const auto [best, winner] = take_largest(keys);
    if (choice == 0) largest = value_of(best);
    if (choice == lane_id()) id = winner, share = expf(value_of(best) - largest);
  }

  float part = share;
  if (!arguments.renormalizes) {
    part = 0;
#pragma unroll
    for (int i = 0; i < VALUES; ++i)
      if (i * kLanes + lane_id() < experts) part += expf(logits[i] - largest);
  }
  const float total = sum_of_lanes(part);
  if (lane_id() >= arguments.top_k) return;
  const i64 slot = i64(token) * arguments.top_k + lane_id();
  arguments.weights[slot] = share / total;
  arguments.ids[slot] = id;
}
