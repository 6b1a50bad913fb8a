// What the kernels of a gated delta net share: the batch, and the workspace between them.
//
// For each token, a value head's state S [value column][key column] takes one step in FP32:
//
//     u = beta * (v - decay * (S k));    S = decay * S + u k^T;    out = S q
//
// Nothing else is carried from token to token but the convolution's last inputs. The bits therefore
// do not depend on where a sequence is cut, on the batch, or on which heads a rank holds.
#pragma once

#include "elements.cuh"

namespace kernel_routes::gdn {

constexpr int kHeadSize = 128;
constexpr int kTaps = 4;
constexpr int kHistory = kTaps - 1;
constexpr int kLaneChannels = kHeadSize / kLanes;  // Where a warp takes one head of a token.
constexpr float kNormEps = 1e-6f;

// Four values: a lane's channels of one token, or a channel's taps.
struct alignas(8) Quad {
  u16 value[4];
};

template <int kCount>
struct alignas(4 * kCount) Floats {
  float value[kCount];
  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
};

// A vector of bools or integers, as the engine keeps it. Its data may be null.
struct Integers {
  const char* data;
  int stride;  // In bytes.
  int bytes;

  __device__ i64 operator[](int i) const {
    const char* place = data + i64(i) * stride;
    if (bytes == 1) return *place;
    return bytes == 4 ? *reinterpret_cast<const int*>(place) : *reinterpret_cast<const i64*>(place);
  }
};

enum class Status { kLive, kPadding, kSlotOutsidePool };

struct Sequence {
  Range tokens;
  Status status;
  bool resumes;  // It starts from its slot's state, and otherwise from zeros.
  i64 slot;
  int checkpoint_end;  // The token before which the state is saved, or tokens.begin for none.
  i64 checkpoint_slot;

  __device__ bool has_work() const { return status == Status::kLive && tokens.begin < tokens.end; }
  __device__ bool has_checkpoint() const { return checkpoint_end > tokens.begin; }
};

struct Batch {
  Integers starts;
  Integers slots;  // Null if no state is kept.
  Integers has_initial_state;
  Integers checkpoint_offsets;
  Integers checkpoint_slots;
  int sequences;
  int tokens;
  int pool_slots;
  int padding_slot;

  __device__ int start(int index) const { return min(max(starts[index], i64(0)), i64(tokens)); }

  __device__ Status status_of(i64 slot) const {
    if (slot < 0 || slot == padding_slot) return Status::kPadding;
    return slot < pool_slots ? Status::kLive : Status::kSlotOutsidePool;
  }

  __device__ Sequence operator[](int index) const {
    Sequence sequence{{start(index), start(index + 1)}, Status::kLive};
    sequence.checkpoint_end = sequence.tokens.begin;
    if (!slots.data) return sequence;
    sequence.slot = slots[index];
    sequence.status = status_of(sequence.slot);
    sequence.resumes = !has_initial_state.data || has_initial_state[index];
    if (!checkpoint_slots.data) return sequence;
    sequence.checkpoint_slot = checkpoint_slots[index];
    const i64 offset = checkpoint_offsets[index];
    const bool is_inside = offset > 0 && offset <= sequence.tokens.end - sequence.tokens.begin;
    if (is_inside && status_of(sequence.checkpoint_slot) == Status::kLive) sequence.checkpoint_end += offset;
    return sequence;
  }
};

// A head's gates take 16 bytes, the least that a copy moves.
struct alignas(16) Gates {
  float decay;
  float beta;
};
constexpr int kGateFloats = sizeof(Gates) / sizeof(float);

// A row of FP32 for each token: the heads of q, k and v, and then each value head's gates.
struct Workspace {
  float* data;
  int key_heads;
  int value_heads;

  __device__ int heads() const { return 2 * key_heads + value_heads; }
  __device__ int row_floats() const { return heads() * kHeadSize + value_heads * kGateFloats; }
  __device__ float* row(int token) const { return data + i64(token) * row_floats(); }

  // Where in a row a value head finds its operands.
  __device__ int q_offset(int value_head) const { return value_head / (value_heads / key_heads) * kHeadSize; }
  __device__ int k_offset(int value_head) const { return q_offset(value_head) + key_heads * kHeadSize; }
  __device__ int v_offset(int value_head) const { return (2 * key_heads + value_head) * kHeadSize; }
  __device__ int gates_offset(int value_head) const { return heads() * kHeadSize + value_head * kGateFloats; }
};

}  // namespace kernel_routes::gdn
