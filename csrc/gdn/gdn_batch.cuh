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

// Four values: a lane's channels of one token, or a channel's taps. They stay packed until they are used,
// so that nothing waits for a load before the next one starts.
struct alignas(8) Quad {
  u32 pairs[2];

  __device__ static Quad of(const u16 (&values)[4]) { return {{values[0] | u32(values[1]) << 16, values[2] | u32(values[3]) << 16}}; }
  __device__ u16 operator[](int i) const { return pairs[i / 2] >> i % 2 * 16; }
};

template <int kCount>
struct alignas(4 * kCount) Floats {
  float value[kCount];
  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
};

// A vector of bools or integers, as the engine keeps it. One that is absent has no bytes.
struct Integers {
  const char* data;
  int stride;  // In bytes.
  int bytes;

  __device__ const char* place(int i) const { return data + i64(i) * stride; }

  // Of a 64-bit integer these read the low half. They take no branch, so that several overlap.
  __device__ int operator[](int i) const { return *reinterpret_cast<const int*>(place(i)); }
  __device__ int get(int i, int otherwise) const { return ptx::load_word_if(bytes > 1, place(i), otherwise); }
  __device__ int get_bool_or_integer(int i, int otherwise) const {
    return get(i, bytes == 1 ? 0 : otherwise) | ptx::load_byte_if(bytes == 1, place(i));
  }
};

enum class Status { kLive, kPadding, kSlotOutsidePool };

// Tokens after which the states are saved in a slot.
struct Span {
  Range tokens;
  int slot;
};

struct Sequence {
  Range tokens;
  Status status;
  bool resumes;  // It starts from its slot's state, and otherwise from zeros.
  int slot;
  int checkpoint_end;  // The token before which the state is saved, or tokens.begin for none.
  int checkpoint_slot;

  __device__ bool has_work() const { return status == Status::kLive && tokens.begin < tokens.end; }
  __device__ bool has_checkpoint() const { return checkpoint_end > tokens.begin; }

  // Span 0 ends at the checkpoint, and span 1 is the rest.
  static constexpr int kSpans = 2;
  __device__ int first_span() const { return has_checkpoint() ? 0 : 1; }
  __device__ Span span(int i) const {
    return i == 0 ? Span{{tokens.begin, checkpoint_end}, checkpoint_slot} : Span{{checkpoint_end, tokens.end}, slot};
  }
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
    const int slot = slots.get(index, 0), checkpoint_slot = checkpoint_slots.get(index, -1);
    const int has_state = has_initial_state.get_bool_or_integer(index, slots.data != nullptr);
    const int offset = checkpoint_offsets.get_bool_or_integer(index, 0);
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

struct RecurrenceArguments {
  Batch batch;
  Workspace workspace;
  float* states;  // [slot][head][value column][key column]. Null if no state is kept.
  i64 slot_stride;
  u16* out;
};

}  // namespace kernel_routes::gdn
