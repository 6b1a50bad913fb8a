// What both kernels for the experts' GEMMs share. kernels/moe/decode_experts.py sets the macros.
//
// The order of summation is one walk over K in ascending steps, into one FP32 accumulator. mma and wgmma
// then give the same bits, so a row's result depends on neither the batch, the kernel nor the format.
//
// A block multiplies one run by two halves of weight rows. In the first GEMM, which is gated, they are
// the gate rows and the up rows of the same outputs. In the second they are neighbours.
#pragma once

#include "activations.cuh"
#include "elements.cuh"
#include "routing.cuh"
#include "stored.cuh"

namespace kernel_routes {

using Element = Choose<FP16, Fp16, Bf16>;

enum Activation { kNoActivation, kSilu, kSiluThenClamp, kGelu, kGeluTanh };
constexpr bool kGated = ACTIVATION != kNoActivation;

// Unlike fminf, it keeps a NaN.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }

struct ExpertGemm {
  Routing routing;
  Matrix x;      // A row for each token in the first GEMM, and for each slot in the second.
  Matrix plain;  // The weight is this or `stored`, with the experts one below the other.
  StoredMatrix stored;
  const void* bias;
  u16* out;
  int outputs;  // Of a row. A multiple of kTileRows.
  int bias_is_fp32;
  float alpha, beta, limit;

  template <int kHalfRows>
  __device__ int blocks_of_a_run() const { return ceil_div(outputs, kGated ? kHalfRows : 2 * kHalfRows); }

  template <int kHalfRows>
  __device__ static int first_output(int block, int half) { return (kGated ? block : 2 * block + half) * kHalfRows; }

  __device__ int weight_row(int expert, int half, int output) const { return (kGated ? 2 * expert + half : expert) * outputs + output; }
  __device__ int row_of_x(int row) const { return kGated ? routing.token_of(row) : row; }

  __device__ float bias_of(int weight_row) const {
    return bias_is_fp32 ? static_cast<const float*>(bias)[weight_row] : Element::widen(static_cast<const u16*>(bias)[weight_row]);
  }

  __device__ float activate(float gate, float up) const {
    if constexpr (ACTIVATION != kSiluThenClamp) gate = at_most(gate, limit);
    if constexpr (ACTIVATION == kGelu)
      gate *= 0.5f * (1 + erff(gate * 0.70710678f));
    else if constexpr (ACTIVATION == kGeluTanh)
      gate *= gelu_tanh_share(gate);
    else
      gate *= fast_sigmoid(alpha * gate);
    if constexpr (ACTIVATION == kSiluThenClamp) gate = at_most(gate, limit);
    return gate * (beta - at_most(-at_most(up, limit), limit));
  }
};

// What a half-written weight gives.
__device__ inline float not_a_number() { return __uint_as_float(0x7fffffff); }

}  // namespace kernel_routes
