// A token's top k experts by sigmoid(logit) + bias, within its best groups, by one warp.
//
// A group's score is the sum of its two best. The bias takes part in the choice and not in the weights.
// Of two equal groups or experts, the lower wins.
#include "choosing.cuh"

using namespace kernel_routes;

struct Arguments {
  Logits logits;  // At most VALUES for each lane.
  const float* bias;
  float* weights;
  int* ids;
  int top_k;   // At most one for each lane.
  int groups;  // The same.
  int top_groups;
  int renormalizes;
  float scale;
};

__device__ float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

__device__ void clear_other_groups(u32 (&keys)[VALUES], const Arguments& arguments) {
  const int group_size = arguments.logits.columns / arguments.groups;
  int group_of[VALUES];
#pragma unroll
  for (int i = 0; i < VALUES; ++i) group_of[i] = (i * kLanes + lane_id()) / group_size;

  u32 group_keys[1] = {};  // Lane g has group g's.
#pragma unroll 1
  for (int group = 0; group < arguments.groups; ++group) {
    u32 members[VALUES];
#pragma unroll
    for (int i = 0; i < VALUES; ++i) members[i] = group_of[i] == group ? keys[i] : 0;
    const float best = value_of(take_largest(members).key);
    const float second = value_of(take_largest(members).key);
    if (group == lane_id()) group_keys[0] = key_of(best + second);
  }

  u32 kept = 0;
#pragma unroll 1
  for (int choice = 0; choice < arguments.top_groups; ++choice) kept |= 1u << take_largest(group_keys).expert;
#pragma unroll
  for (int i = 0; i < VALUES; ++i)
    if (keys[i] && !(kept >> group_of[i] & 1)) keys[i] = 0;
}

extern "C" __global__ void __launch_bounds__(kLanes) experts_route_sigmoid(const __grid_constant__ Arguments arguments) {
  const int token = blockIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  u32 keys[VALUES];
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    const int expert = i * kLanes + lane_id();
    const bool exists = expert < arguments.logits.columns;
    keys[i] = exists ? key_of(sigmoid(arguments.logits.at(token, expert)) + arguments.bias[expert]) : 0;
  }
  if (arguments.top_groups < arguments.groups) clear_other_groups(keys, arguments);

  int id = 0;  // Lane i keeps choice i.
#pragma unroll 1
  for (int choice = 0; choice < arguments.top_k; ++choice) {
    const Chosen chosen = take_largest(keys);
    if (choice == lane_id()) id = chosen.expert;
  }

  const bool has_choice = lane_id() < arguments.top_k;
  float weight = has_choice ? sigmoid(arguments.logits.at(token, id)) : 0;
  if (arguments.renormalizes) weight /= sum_of_lanes(weight) + 1e-20f;
  if (!has_choice) return;
  const i64 slot = i64(token) * arguments.top_k + lane_id();
  arguments.weights[slot] = weight * arguments.scale;
  arguments.ids[slot] = id;
}
