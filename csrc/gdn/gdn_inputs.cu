// What a gated delta net does before its recurrence: the causal convolution, SiLU, the norms of q and k,
// and the gates. All of it is in FP32, and nothing is rounded to 16 bits.
//
// A warp takes one head. The first blocks take one sequence each: they alone touch its convolution state,
// and so compute the tokens that reach back into it. The other blocks take tiles of the remaining tokens,
// and fill the output for padding. With DECODE there are no more tokens than sequences, and no tiles: a
// sequence's block walks all its tokens, in few registers.
#include "activations.cuh"
#include "gdn_batch.cuh"

using namespace kernel_routes;
using namespace kernel_routes::gdn;

using Element = Choose<FP16, Fp16, Bf16>;

// A matrix in FP32 or in the model's type.
struct Numbers {
  const void* data;
  i64 row_stride;
  int column_stride;
  int is_fp32;

  __device__ float at(int row, int column) const {
    const i64 place = row * row_stride + i64(column) * column_stride;
    return is_fp32 ? static_cast<const float*>(data)[place] : Element::widen(static_cast<const u16*>(data)[place]);
  }
};

struct ConvStates {
  u16* data;  // May be null.
  i64 slot_stride;
  int channel_stride;
  int token_stride;
  int has_aligned_quads;  // A token's channels are neighbours.

  __device__ u16* at(i64 slot, int channel, int token) const { return data + slot * slot_stride + channel * channel_stride + token * token_stride; }

  __device__ Quad load(i64 slot, int channel, int token) const {
    if (has_aligned_quads) return *reinterpret_cast<const Quad*>(at(slot, channel, token));
    Quad row;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) row.value[c] = *at(slot, channel + c, token);
    return row;
  }

  __device__ void store(i64 slot, int channel, int token, const Quad& row) const {
    if (has_aligned_quads) {
      *reinterpret_cast<Quad*>(at(slot, channel, token)) = row;
      return;
    }
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) *at(slot, channel + c, token) = row.value[c];
  }
};

struct Arguments {
  Batch batch;
  Workspace workspace;
  Matrix qkv;
  Numbers a, b, a_log, dt_bias;
  const u16* conv_weight;  // [channels][kTaps]. Null leaves out the convolution and SiLU.
  ConvStates conv_states;
  u16* out;
  float scale;
};

class Head {
 public:
  __device__ Head(const Arguments& arguments, int head)
      : arguments_(arguments),
        head_(head),
        value_head_(head - 2 * arguments.workspace.key_heads),
        channel_(head * kHeadSize + lane_id() * kLaneChannels) {
    if (!arguments.conv_weight) return;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) weight_[c] = reinterpret_cast<const Quad*>(arguments.conv_weight)[channel_ + c];
  }

  __device__ void whole_sequence(int index) const {
    const Batch& batch = arguments_.batch;
    const Sequence sequence = batch[index];
    // The block also stands for the token of its number, which may lie outside all sequences.
    const bool is_outside = index < batch.tokens && (index < batch.start(0) || index >= batch.start(batch.sequences));
    if (is_outside) fill_output(index, 1, 0);
    if (sequence.status != Status::kLive) {
      for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token)
        fill_output(token, 1, sequence.status == Status::kPadding ? 0 : kNan);
    }
    if (!sequence.has_work()) return;

    Quad rows[kTaps];
#pragma unroll
    for (int i = 0; i < kHistory; ++i) rows[i] = input(sequence, sequence.tokens.begin - kHistory + i);
#pragma unroll 1
    for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token) {
      rows[kHistory] = input(token);
      compute<1>(rows, token, 1);
#pragma unroll
      for (int i = 0; i < kHistory; ++i) rows[i] = rows[i + 1];
      if (token + 1 == sequence.checkpoint_end) save(rows, sequence.checkpoint_slot);
    }
    save(rows, sequence.slot);
  }

  __device__ void start_sequence(int index) const {
    const Sequence sequence = arguments_.batch[index];
    if (!sequence.has_work()) return;
    const Range tokens = sequence.tokens;
    Quad rows[2 * kHistory], last[kHistory], at_checkpoint[kHistory];
#pragma unroll
    for (int i = 0; i < 2 * kHistory; ++i) rows[i] = input(sequence, min(tokens.begin - kHistory + i, tokens.end - 1));
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      last[i] = input(sequence, tokens.end - kHistory + i);
      if (sequence.has_checkpoint()) at_checkpoint[i] = input(sequence, sequence.checkpoint_end - kHistory + i);
    }
    const u32 wanted = (1u << min(tokens.end - tokens.begin, kHistory)) - 1;
    compute<kHistory>(rows, tokens.begin, wanted);
    if (sequence.has_checkpoint()) save(at_checkpoint, sequence.checkpoint_slot);
    save(last, sequence.slot);
  }

  __device__ void continue_sequences(int first_token) const {
    const Batch& batch = arguments_.batch;
    Quad rows[kHistory + TILE_TOKENS];
#pragma unroll
    for (int i = 0; i < kHistory + TILE_TOKENS; ++i) rows[i] = input(min(max(first_token - kHistory + i, 0), batch.tokens - 1));

    // Lane i looks up token i.
    const int token = first_token + lane_id();
    const bool exists = lane_id() < TILE_TOKENS && token < batch.tokens;
    const int index = exists ? sequence_of(token) : -1;
    Status status = Status::kPadding;
    if (index >= 0) status = batch.status_of(batch.slots.get(index, 0));
    const bool is_wanted = status == Status::kLive && token >= batch.start(index) + kHistory;
    compute<TILE_TOKENS>(rows, first_token, __ballot_sync(kAllLanes, is_wanted));

    fill_output(first_token, __ballot_sync(kAllLanes, exists && status == Status::kPadding), 0);
    fill_output(first_token, __ballot_sync(kAllLanes, status == Status::kSlotOutsidePool), kNan);
  }

 private:
  static constexpr u16 kNan = 0x7fff;  // In either type.

  // Gives -1 for a token outside all sequences.
  __device__ int sequence_of(int token) const {
    const Batch& batch = arguments_.batch;
    int low = -1, high = batch.sequences + 1;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (batch.start(middle) <= token)
        low = middle;
      else
        high = middle;
    }
    return low < batch.sequences ? low : -1;
  }

  __device__ Quad input(int token) const {
    return *reinterpret_cast<const Quad*>(arguments_.qkv.data + token * arguments_.qkv.stride + channel_);
  }

  // The token may lie up to kHistory before the sequence.
  __device__ Quad input(const Sequence& sequence, int token) const {
    const int offset = token - sequence.tokens.begin;
    if (offset >= 0) return input(token);
    if (!sequence.resumes || !arguments_.conv_states.data) return {};
    return arguments_.conv_states.load(sequence.slot, channel_, kHistory + offset);
  }

  __device__ void save(const Quad* history, i64 slot) const {
    if (!arguments_.conv_states.data) return;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) arguments_.conv_states.store(slot, channel_, i, history[i]);
  }

  // Bit i of `wanted` stands for token first_token + i, whose inputs are rows i to i + kHistory.
  template <int kTokens>
  __device__ void compute(const Quad (&rows)[kHistory + kTokens], int first_token, u32 wanted) const {
    if (value_head_ >= 0 && wanted >> lane_id() & 1) write_gates(first_token + lane_id());
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (!(wanted >> i & 1)) continue;
      Floats<kLaneChannels> values;
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) values[c] = convolve(rows + i, c);
      if (value_head_ < 0) normalize(values);
      *reinterpret_cast<Floats<kLaneChannels>*>(arguments_.workspace.row(first_token + i) + channel_) = values;
    }
  }

  __device__ float convolve(const Quad* rows, int c) const {
    if (!arguments_.conv_weight) return Element::widen(rows[kHistory].value[c]);
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum = fmaf(Element::widen(weight_[c].value[tap]), Element::widen(rows[tap].value[c]), sum);
    return sum * fast_sigmoid(sum);
  }

  __device__ void normalize(Floats<kLaneChannels>& values) const {
    float squares = 0;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) squares = fmaf(values[c], values[c], squares);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    const bool is_query = head_ < arguments_.workspace.key_heads;
    const float factor = rsqrtf(squares + kNormEps) * (is_query ? arguments_.scale : 1);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) values[c] *= factor;
  }

  __device__ void write_gates(int token) const {
    const float a = arguments_.a.at(token, value_head_) + arguments_.dt_bias.at(0, value_head_);
    const float b = arguments_.b.at(token, value_head_);
    const float rate = expf(arguments_.a_log.at(0, value_head_));
    const float softplus = a > 20 ? a : log1pf(expf(a));
    const Workspace& workspace = arguments_.workspace;
    *reinterpret_cast<Gates*>(workspace.row(token) + workspace.gates_offset(value_head_)) = {expf(-rate * softplus), fast_sigmoid(b)};
  }

  __device__ void fill_output(int first_token, u32 tokens, u16 value) const {
    if (value_head_ < 0) return;
    for (; tokens; tokens &= tokens - 1) {
      const i64 row = i64(first_token + __ffs(tokens) - 1) * arguments_.workspace.value_heads + value_head_;
      reinterpret_cast<Quad*>(arguments_.out + row * kHeadSize)[lane_id()] = {{value, value, value, value}};
    }
  }

  const Arguments& arguments_;
  const int head_;
  const int value_head_;  // Negative for q and k.
  const int channel_;
  Quad weight_[kLaneChannels] = {};
};

extern "C" __global__ void __launch_bounds__(THREADS, DECODE ? 8 : 5) gdn_inputs(const __grid_constant__ Arguments arguments) {
  const int head = blockIdx.y * (THREADS / kLanes) + warp_id();
  const bool exists = head < arguments.workspace.heads();
  if (exists && blockIdx.x == 0 && arguments.conv_weight)
    ptx::prefetch_to_l2(arguments.conv_weight + (head * kHeadSize + lane_id() * kLaneChannels) * kTaps);
  ptx::wait_for_previous_kernel();
  // Only after the wait, since the recurrence reads its states before its own. And not for long blocks,
  // which would crowd on the multiprocessors that are free first.
  if constexpr (DECODE) ptx::let_next_kernel_start();
  if (!exists) return;
  const int tile = int(blockIdx.x) - arguments.batch.sequences;
  if constexpr (DECODE)
    Head(arguments, head).whole_sequence(blockIdx.x);
  else if (tile < 0)
    Head(arguments, head).start_sequence(blockIdx.x);
  else
    Head(arguments, head).continue_sequences(tile * TILE_TOKENS);
}
