// The FP32 sums of 16 rows and 8 tokens, and how each generation of GPU adds a step to them.
//   add(weights, x0, x1)  the operands as mma.m16n8k16 lays them out, by operand_lane()
//   for_each(visit)       visit(token, row, sum), once in the warp for each sum
#pragma once

#include "elements.cuh"

namespace kernel_routes {

// Ampere and later, and FP16 on Turing.
template <class Element>
class TensorCoreSums {
 public:
  __device__ void add(const Words& weights, u32 x0, u32 x1) {
    if constexpr (kVariant >= 80) {
      ptx::mma_16x8x16<Element::kIsFp16>(sums_, weights, x0, x1);
    } else {
      ptx::mma_16x8x8(sums_, weights[0], weights[1], x0);
      ptx::mma_16x8x8(sums_, weights[2], weights[3], x1);
    }
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(2 * (lane_id() % 4) + i % 2, 8 * (i / 2) + lane_id() / 4, sums_[i]);
  }

 private:
  float sums_[4] = {};
};

// FP16 on Volta, and BF16 before Ampere, which has no tensor cores for it. The four lanes that share
// a row each sum their own four columns of every step, and a tree reduces them at the end.
template <class Element>
class QuarterSums {
 public:
  __device__ void add(const Words& weights, u32 x0, u32 x1) {
    if constexpr (Element::kIsFp16) {
#pragma unroll
      for (int half = 0; half < 2; ++half) ptx::mma_8x8x4(sums_[half], weights[half], weights[half + 2], x0, x1);
    } else {
#pragma unroll
      for (int token = 0; token < 8; ++token) {
        const int holder = 4 * token + operand_lane() % 4;
        const u32 x[2] = {from_operand_lane(x0, holder), from_operand_lane(x1, holder)};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int half = i % 2, pair = i / 4, shift = i / 2 % 2 * 16;
          float& sum = sums_[half][token];
          sum = fmaf(Element::widen(weights[half + 2 * pair] >> shift), Element::widen(x[pair] >> shift), sum);
        }
      }
    }
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const int lane = lane_id();
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float sum = sums_[half][i];
#pragma unroll
        for (int distance = 1; distance <= 2; ++distance)
          sum += __uint_as_float(from_operand_lane(__float_as_uint(sum), operand_lane() ^ distance));
        if (operand_lane() % 4) continue;
        if constexpr (Element::kIsFp16)
          visit((i & 5) + (lane & 2), 8 * half + (lane & 1) + (i & 2) + lane / 16 * 4, sum);
        else
          visit(i, 8 * half + operand_lane() / 4, sum);
      }
  }

 private:
  float sums_[2][8] = {};
};

template <class Element>
using Sums = Choose<kVariant >= (Element::kIsFp16 ? 75 : 80), TensorCoreSums<Element>, QuarterSums<Element>>;

}  // namespace kernel_routes
