// A warp's choice among a token's experts. Lane l holds the keys of experts l, l + 32, and so on.
#pragma once

#include "logits.cuh"

namespace kernel_routes {

struct Chosen {
  u32 key;
  u32 expert;
};

// Gives every lane the largest key, and clears it. Of two equal keys, the lower expert wins.
template <int kValues>
__device__ inline Chosen take_largest(u32 (&keys)[kValues]) {
  u32 key = 0, expert = 0;
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    if (keys[i] > key) key = keys[i], expert = i * kLanes + lane_id();
  const u32 best = largest_of_lanes(key), winner = ~largest_of_lanes(key == best ? ~expert : 0);
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    if (i * kLanes + lane_id() == winner) keys[i] = 0;
  return {best, winner};
}

}  // namespace kernel_routes
