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

  // Of a 64-bit integer it reads the low half, so that no conversion waits for the load.
  __device__ int operator[](int i) const {
    const char* place = data + i64(i) * stride;
    return bytes == 1 ? *place : *reinterpret_cast<const int*>(place);
  }

  __device__ int get(int i, int otherwise) const { return data ? (*this)[i] : otherwise; }
};

enum class Status { kLive, kPadding, kSlotOutsidePool };

struct Sequence {
  Range tokens;
  Status status;
  bool resumes;  // It starts from its slot's state, and otherwise from zeros.
  int slot;
  int checkpoint_end;  // The token before which the state is saved, or tokens.begin for none.
  int checkpoint_slot;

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

  __device__ int clamped(int token) const { return min(max(token, 0), tokens); }
  __device__ int start(int index) const { return clamped(starts[index]); }

  __device__ Status status_of(int slot) const {
    if (!slots.data) return Status::kLive;
    if (slot < 0 || slot == padding_slot) return Status::kPadding;
    return slot < pool_slots ? Status::kLive : Status::kSlotOutsidePool;
  }

  __device__ Sequence operator[](int index) const {
    // Every load comes before any use, so that they overlap.
    const int first = starts[index], last = starts[index + 1];
    const int slot = slots.get(index, 0), has_state = has_initial_state.get(index, slots.data != nullptr);
    const int offset = checkpoint_offsets.get(index, 0), checkpoint_slot = checkpoint_slots.get(index, -1);
    const Range range{clamped(first), clamped(last)};
    const bool saves = offset > 0 && offset <= range.end - range.begin && status_of(checkpoint_slot) == Status::kLive;
    return {range, status_of(slot), has_state != 0, slot, range.begin + (saves ? offset : 0), checkpoint_slot};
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
