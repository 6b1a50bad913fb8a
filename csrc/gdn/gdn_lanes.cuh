// How a warp holds rows of a state in registers.
//
// kParts lanes share a row: part p holds entries 4p to 4p + 3 of every 4 * kParts. A dot product sums each part in
// ascending order, and then the parts by a balanced tree.
#pragma once

#include "gdn_batch.cuh"

namespace kernel_routes::gdn {

constexpr int kParts = 8;
constexpr int kPartSize = kHeadSize / kParts;
constexpr int kGroups = kLanes / kParts;  // A group of lanes shares its rows.

// Neighbours are the same part, which halves the cycles of a read from shared memory.
__device__ inline int part_of_lane() { return lane_id() / kGroups; }
__device__ inline int group_of_lane() { return lane_id() % kGroups; }

using Four = Floats<4>;

// A lane's share of a row, or of a vector that multiplies the rows.
struct Part {
  Four four[kPartSize / 4];
  __device__ float& operator[](int i) { return four[i / 4][i % 4]; }
  __device__ float operator[](int i) const { return four[i / 4][i % 4]; }
};

__device__ inline Part read_part(const Four* vector, int index = part_of_lane()) {
  Part part;
#pragma unroll
  for (int i = 0; i < kPartSize / 4; ++i) part.four[i] = vector[i * kParts + index];
  return part;
}

template <int kRows>
__device__ inline Floats<kRows> partial_dots(const Part (&rows)[kRows], const Part& vector) {
  Floats<kRows> sums;
#pragma unroll
  for (int i = 0; i < kPartSize; ++i)
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] = i == 0 ? rows[r][i] * vector[i] : fmaf(rows[r][i], vector[i], sums[r]);
  return sums;
}

// Every lane of the group gets the result. Its parts are kLaneStride lanes apart.
template <int kLaneStride = kGroups, int kRows>
__device__ inline Floats<kRows> sum_over_parts(Floats<kRows> sums) {
#pragma unroll
  for (int distance = 1; distance < kParts; distance *= 2)
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] += __shfl_xor_sync(kAllLanes, sums[r], distance * kLaneStride);
  return sums;
}

// The step in gdn_batch.cuh, given S k.
template <int kRows>
__device__ inline void apply_delta_rule(Part (&rows)[kRows], const Floats<kRows>& recalled, const Part& k, const Floats<kRows>& v, Gates gates) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float u = gates.beta * fmaf(-gates.decay, recalled[r], v[r]);
#pragma unroll
    for (int i = 0; i < kPartSize; ++i) rows[r][i] = fmaf(u, k[i], gates.decay * rows[r][i]);
  }
}

}  // namespace kernel_routes::gdn
