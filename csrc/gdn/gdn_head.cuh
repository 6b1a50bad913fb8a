// What a gated delta net does before its recurrence: the causal convolution, SiLU, the norms of q and k,
// and the gates. All of it is in FP32, and nothing is rounded to 16 bits. A warp takes one head.
#pragma once

#include "activations.cuh"
#include "gdn_batch.cuh"

namespace kernel_routes::gdn {

using Element = Choose<FP16, Fp16, Bf16>;

// A matrix in FP32 or in the model's type.
struct Numbers {
  const u16* data;
  i64 row_stride;
  int column_stride;
  int is_fp32;

  // Reads halves, since a branch on the type would keep several of these from overlapping.
  __device__ float at(int row, int column) const {
    const u16* place = data + ((row * row_stride + i64(column) * column_stride) << is_fp32);
    const u16 low = place[0], high = place[is_fp32];
    return is_fp32 ? __builtin_bit_cast(float, u32(high) << 16 | low) : Element::widen(low);
  }
};

// The inputs that the convolution still needs, oldest first.
struct History {
  Quad rows[kHistory];
};

struct ConvStates {
  u16* data;  // May be null.
  i64 slot_stride;
  int channel_stride;
  int token_stride;
  int has_aligned_quads;  // A token's channels are neighbours.

  __device__ u16* at(i64 slot, int channel, int token) const { return data + slot * slot_stride + (channel * channel_stride + token * token_stride); }

  __device__ History load(i64 slot, int channel) const {
    History history;
    if (has_aligned_quads) {
#pragma unroll
      for (int i = 0; i < kHistory; ++i) history.rows[i] = *reinterpret_cast<const Quad*>(at(slot, channel, i));
      return history;
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      u16 row[kLaneChannels];
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) row[c] = *at(slot, channel + c, i);
      history.rows[i] = Quad::of(row);
    }
    return history;
  }

  __device__ void store(i64 slot, int channel, const History& history) const {
    if (has_aligned_quads) {
#pragma unroll
      for (int i = 0; i < kHistory; ++i) *reinterpret_cast<Quad*>(at(slot, channel, i)) = history.rows[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) *at(slot, channel + c, i) = history.rows[i][c];
  }
};

struct Inputs {
  Batch batch;
  Workspace workspace;
  Matrix qkv;
  Numbers a, b, a_log, dt_bias;
  const u16* conv_weight;  // [channels][kTaps]. Null leaves out the convolution and SiLU.
  ConvStates conv_states;
  u16* out;
  float scale;
};

constexpr u16 kNan = 0x7fff;  // In either type.

__device__ inline void write_gates(const Inputs& inputs, int token, int value_head) {
  const float a = inputs.a.at(token, value_head) + inputs.dt_bias.at(0, value_head);
  const float beta = fast_sigmoid(inputs.b.at(token, value_head));
  const float rate = expf(inputs.a_log.at(0, value_head));
  const float softplus = a > 20 ? a : log1pf(expf(a));
  const Workspace& workspace = inputs.workspace;
  *reinterpret_cast<Gates*>(workspace.row(token) + workspace.gates_offset(value_head)) = {expf(-rate * softplus), beta};
}

// A lane's channels of one head. The heads of q come first, and then those of k and of v.
class Head {
 public:
  __device__ Head(const Inputs& inputs, int head)
      : inputs_(inputs),
        head_(head),
        value_head_(head - 2 * inputs.workspace.key_heads),
        channel_(head * kHeadSize + lane_id() * kLaneChannels) {
    if (!inputs.conv_weight) return;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) weight_[c] = reinterpret_cast<const Quad*>(inputs.conv_weight)[channel_ + c];
  }

  __device__ static void prefetch_weights(const Inputs& inputs, int head) {
    if (inputs.conv_weight) ptx::prefetch_to_l2(inputs.conv_weight + (head * kHeadSize + lane_id() * kLaneChannels) * kTaps);
  }

  __device__ int value_head() const { return value_head_; }
  __device__ bool is_value() const { return value_head_ >= 0; }

  __device__ Quad input(int token) const { return *reinterpret_cast<const Quad*>(inputs_.qkv.data + token * inputs_.qkv.stride + channel_); }

  __device__ History load_history(const Sequence& sequence) const {
    if (!sequence.resumes || !inputs_.conv_states.data) return {};
    return inputs_.conv_states.load(sequence.slot, channel_);
  }

  __device__ void save_history(const History& history, i64 slot) const {
    if (inputs_.conv_states.data) inputs_.conv_states.store(slot, channel_, history);
  }

  // Writes a token's row of the workspace. Returns the history that the next token needs.
  __device__ History write(int token, const History& history, const Quad& input) const {
    Floats<kLaneChannels> values;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) values[c] = Element::widen(input[c]);
    if (inputs_.conv_weight) convolve(values, history);
    if (!is_value()) normalize(values);
    *reinterpret_cast<Floats<kLaneChannels>*>(inputs_.workspace.row(token) + channel_) = values;
    return {{history.rows[1], history.rows[2], input}};
  }

  __device__ void fill_output(int token, u16 value) const {
    if (!is_value()) return;
    const i64 row = i64(token) * inputs_.workspace.value_heads + value_head_;
    reinterpret_cast<Quad*>(inputs_.out + row * kHeadSize)[lane_id()] = Quad::of({value, value, value, value});
  }

 private:
  __device__ void convolve(Floats<kLaneChannels>& values, const History& history) const {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kHistory; ++tap) sum = fmaf(Element::widen(weight_[c][tap]), Element::widen(history.rows[tap][c]), sum);
      sum = fmaf(Element::widen(weight_[c][kHistory]), values[c], sum);
      values[c] = sum * fast_sigmoid(sum);
    }
  }

  __device__ void normalize(Floats<kLaneChannels>& values) const {
    float squares = 0;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) squares = fmaf(values[c], values[c], squares);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    const bool is_query = head_ < inputs_.workspace.key_heads;
    const float factor = rsqrtf(squares + kNormEps) * (is_query ? inputs_.scale : 1);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) values[c] *= factor;
  }

  const Inputs& inputs_;
  const int head_;
  const int value_head_;  // Negative for q and k.
  const int channel_;
  Quad weight_[kLaneChannels] = {};
};

}  // namespace kernel_routes::gdn
