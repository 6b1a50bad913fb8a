// How wgmma's sums leave a kernel whose weight is the register operand. A thread then has rows lane / 4 and 8 more of
// its warp's 16, for two tokens of every eight, and the output wants each token's rows together.
#pragma once

#include "boxes.cuh"
#include "sm90_ptx.cuh"

namespace kernel_routes {

constexpr int kGroupWarps = 4, kGroupThreads = kGroupWarps * kLanes;

// A barrier for one warpgroup of consumers.
__device__ inline void sync_group(int group) { ptx::sync_threads<kGroupThreads>(1 + group); }

// Waits until the warpgroup may overwrite its scratch.
__device__ inline void claim_scratch(int group) {
  ptx::wait_until_boxes_are_read();
  sync_group(group);
}

// Rounds the warp's sums for kTokens tokens into `lines`, where each token has a line of the warpgroup's 64 outputs.
template <class Element, int kTokens, int kSums>
__device__ __forceinline__ void write_lines(char* lines, const float (&sums)[kSums], int first_token, int warp) {
  char* place = lines + swizzled(lane_id() / 16 * 8 + lane_id() % 8, warp % kGroupWarps * 2 + lane_id() / 8 % 2);
#pragma unroll
  for (int token = 0; token < kTokens; token += 16) {
    const int first = (first_token + token) / 2;
    if (first >= kSums) break;
    Words matrices{};
#pragma unroll
    for (int i = 0; i < 4 && first + 2 * i < kSums; ++i) matrices[i] = Element::round_pair(sums[first + 2 * i], sums[first + 2 * i + 1]);
    ptx::store_transposed(place + token * kLineBytes, matrices);
  }
}

// Stores a warpgroup's outputs through its scratch, kRound tokens at a time, and does not wait for the last copy.
// `out` is a map of windows: see cuda/tensor_map.py.
template <class Element, int kRound, int kSums>
__device__ __forceinline__ void store_lines(const float (&sums)[kSums], char* lines, const ptx::TensorMap& out, int warp,
                                            int first_token, int tokens, int first_output) {
  const int group = warp / kGroupWarps;
#pragma unroll
  for (int round = 0; round < 2 * kSums; round += kRound) {
    if (round >= tokens) break;
    const int count = min(kRound, tokens - round);
    claim_scratch(group);
    write_lines<Element, kRound>(lines, sums, round, warp);
    ptx::publish_to_copy_engine();
    sync_group(group);
    if (threadIdx.x % kGroupThreads == 0) ptx::store_box(lines, out, first_output, kRound - count, first_token + round + count);
  }
}

// From a warp's sums of 16 rows and 8 tokens, gives each lane four consecutive rows of token lane / 4:
// transposed, a lane has one token, and it then trades with its neighbour.
template <class Element>
__device__ __forceinline__ uint2 round_four_rows(const float* sums) {
  const bool is_odd = lane_id() % 2;
  const u32 upper = ptx::transpose(Element::round_pair(sums[0], sums[1]));
  const u32 lower = ptx::transpose(Element::round_pair(sums[2], sums[3]));
  const u32 traded = __shfl_xor_sync(kAllLanes, is_odd ? upper : lower, 1);
  return is_odd ? uint2{traded, lower} : uint2{upper, traded};
}

__device__ inline int first_of_four_rows() { return lane_id() % 2 * 8 + (lane_id() & 2) * 2; }

// `bias` has so many `rows`, and the warp's begin at `first_row`.
template <class Element, int kSums>
__device__ __forceinline__ void add_bias(float (&sums)[kSums], const u16* bias, int rows, int first_row) {
  const int row = first_row + lane_id() / 4;
  const float values[2] = {Element::widen(bias[min(row, rows - 1)]), Element::widen(bias[min(row + 8, rows - 1)])};
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] += values[i / 2 % 2];
}

// `out` is dense, with so many `tokens` and `rows`.
template <int kSums>
__device__ __forceinline__ void store_fp32(const float (&sums)[kSums], void* out, int tokens, int rows, int first_token, int first_row) {
  const int token = first_token + lane_id() % 4 * 2, row = first_row + lane_id() / 4;
  float* first = static_cast<float*>(out) + i64(token) * rows + row;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
    if (token + down < tokens && row + across < rows) first[i64(down) * rows + across] = sums[i];
  }
}

}  // namespace kernel_routes
