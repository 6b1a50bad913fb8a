// What follows the gated residual's two GEMMs. The decode kernels and gated_finish.cu share it.
#pragma once

#include "elements.cuh"

namespace kernel_routes {

// vLLM keeps a GEMM's result in the activations' type, and SGLang in FP32.
template <class Element>
__device__ inline float as_kept(float sum, bool rounds_sums) {
  return rounds_sums ? Element::widen(Element::round(sum)) : sum;
}

__device__ inline float sigmoid(float value) { return 1 / (1 + expf(-value)); }

// The weight's first `rank` rows give silu(sum / streams), and the rest the injection logits.
struct DownOutputs {
  u16* lowrank;
  u16* inject;
  int rank;
  int rows;
  int streams;
  int rounds_sums;

  template <class Element>
  __device__ void store(i64 token, int row, float sum) const {
    const float scaled = as_kept<Element>(sum, rounds_sums) / streams;
    if (row < rank)
      lowrank[token * rank + row] = Element::round(scaled * sigmoid(scaled));
    else
      inject[token * (rows - rank) + row - rank] = Element::round(sum);
  }
};

// The mean over the streams, in ascending order, of sigmoid(gate) * xn.
struct MixOutputs {
  Matrix xn;
  u16* out;
  int hidden;
  int rounds_sums;

  template <class Element, int kStreams>
  __device__ void store(i64 token, int column, const float* gates, int gate_stride) const {
    float total = 0;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream)
      total += sigmoid(as_kept<Element>(gates[stream * gate_stride], rounds_sums)) *
               Element::widen(xn.data[token * xn.stride + stream * hidden + column]);
    out[token * hidden + column] = Element::round(total / kStreams);
  }
};

}  // namespace kernel_routes
