// Attention's order of summation. A query's bits follow from its own keys, values and window, and the head size.
//
// 1. Keys are cut into spans at fixed positions, and spans into steps of STEP_TOKENS.
// 2. A score is one chain of mma.m16n8k16 along the head. It is scaled to base 2.
// 3. A span starts from nothing. Each step raises the running maximum to that of its scores, rescales the sums, rounds
//    its weights to the values' type, and adds them and their products with the values in a chain of mma, 16 keys at a time.
// 4. Spans are merged from first to last, each into the sum of those before it. A sink comes last.
//
// A step or a span in which a query sees no key changes nothing, so queries may share a tile.
#pragma once

#include "elements.cuh"

namespace kernel_routes {

constexpr int kStepTokens = STEP_TOKENS;
constexpr int kShortestSpan = SHORTEST_SPAN;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kNoMaximum = -3e38f;  // Finite, so that the difference of two is not NaN.

// Short spans let many blocks share a short sequence, and long ones keep a long sequence's partial sums few.
// So a span is twice as long each time that the position quadruples. A window ends that growth.
__device__ inline int span_doublings(int position, int window) {
  return (33 - __clz(u32(min(position, window - 1)) / SPAN_GROWTH_START)) / 2;
}

__device__ inline int span_length(int position, int window) { return kShortestSpan << span_doublings(position, window); }
__device__ inline int span_end(int position, int window) { return (position | (span_length(position, window) - 1)) + 1; }

// How many spans come before the one that holds this position. The second term is for those that are shorter than it.
__device__ inline int span_number(int position, int window) {
  const int doublings = span_doublings(position, window);
  return (u32(position) / kShortestSpan >> doublings) + SPAN_GROWTH_START / kShortestSpan / 2 * ((1 << doublings) - 1);
}

// The factors that bring two partial sums to their common maximum.
struct Rescaling {
  float maximum;
  float first;
  float second;

  __device__ Rescaling(float first_maximum, float second_maximum) {
    maximum = fmaxf(first_maximum, second_maximum);
    first = ptx::power_of_two(first_maximum - maximum);
    second = ptx::power_of_two(second_maximum - maximum);
  }

  __device__ float add(float first_sum, float second_sum) const { return fmaf(second_sum, second, first_sum * first); }
};

// Within 2^-21. The hardware's tanh is good to 2^-11, which a cap of 50 would turn into 2% of a weight.
__device__ inline float precise_tanh(float x) { return 1 - 2 * ptx::reciprocal(ptx::power_of_two(2 * kLog2E * x) + 1); }

// Where results go. A row is a query token and one of the `group` query heads that share a KV head.
struct AttentionOutput {
  u16* data;  // [tokens, query heads, head size]
  const void* sinks;
  int has_fp32_sinks;
  int tokens;
  int query_heads;
  int group;

  __device__ int token(int row) const { return u32(row) / group; }
  __device__ int query_head(int kv_head, int row) const { return kv_head * group + u32(row) % group; }
  __device__ u32 row_number(int kv_head, int row) const { return token(row) * query_heads + query_head(kv_head, row); }
  __device__ u16* row_data(int kv_head, int row) const { return data + u64(row_number(kv_head, row)) * HEAD_SIZE; }

  // What a row's weighted sums are multiplied by. A row that saw no key gives zeros.
  __device__ float normalizer(int kv_head, int row, float maximum, float weight_sum) const {
    if (!sinks) return weight_sum == 0 ? 0 : ptx::reciprocal(weight_sum);
    const int head = query_head(kv_head, row);
    const float sink = has_fp32_sinks ? static_cast<const float*>(sinks)[head]
                                      : __uint_as_float(u32(static_cast<const u16*>(sinks)[head]) << 16);
    const Rescaling rescaling(maximum, sink * kLog2E);
    return weight_sum == 0 ? 0 : rescaling.first * ptx::reciprocal(rescaling.add(weight_sum, 1));
  }

  // Adding zero drops the sign of a zero, which an empty span can change.
  template <class Element = Bf16>
  __device__ static u16 round(float sum, float normalizer) { return Element::round(sum * normalizer + 0.0f); }
};

template <int kCount>
struct alignas(4 * kCount) Floats {
  float value[kCount];
};

// One row's sums over some spans, in scratch memory.
struct alignas(32) PartialRow {
  float sums[HEAD_SIZE];
  float maximum;
  float weight_sum;
};

}  // namespace kernel_routes
