// Fills the workspace for gdn_recurrence.cu, with what gdn_head.cuh computes.
//
// The first blocks take one sequence each: they alone touch its convolution state, and so compute the tokens
// that reach back into it. The other blocks take tiles of the remaining tokens, and fill the output for padding.
#include "gdn_head.cuh"

using namespace kernel_routes;
using namespace kernel_routes::gdn;

using Arguments = Inputs;

class Writer {
 public:
  __device__ Writer(const Inputs& inputs, int head) : inputs_(inputs), batch_(inputs.batch), head_(inputs, head) {}

  __device__ void start_sequence(int index) const {
    const Sequence sequence = batch_[index];
    if (!sequence.has_work()) return;
    const Range tokens = sequence.tokens;
    const int count = min(tokens.end - tokens.begin, kHistory);
    History history = head_.load_history(sequence);
    write_gates_of(tokens.begin, (1u << count) - 1);
#pragma unroll 1
    for (int token = tokens.begin; token < tokens.begin + count; ++token) {
      history = head_.write(token, history, head_.input(token));
      if (token + 1 == sequence.checkpoint_end) head_.save_history(history, sequence.checkpoint_slot);
    }
    if (sequence.checkpoint_end > tokens.begin + count) head_.save_history(history_before(sequence.checkpoint_end), sequence.checkpoint_slot);
    head_.save_history(count < kHistory ? history : history_before(tokens.end), sequence.slot);
  }

  __device__ void continue_sequences(int first_token) const {
    Quad rows[kHistory + TILE_TOKENS];
#pragma unroll
    for (int i = 0; i < kHistory + TILE_TOKENS; ++i) rows[i] = head_.input(min(max(first_token - kHistory + i, 0), batch_.tokens - 1));

    // Lane i looks up token i.
    const int token = first_token + lane_id();
    const bool exists = lane_id() < TILE_TOKENS && token < batch_.tokens;
    const int index = exists ? sequence_of(token) : -1;
    Status status = Status::kPadding;
    if (index >= 0) status = batch_.status_of(batch_.slots.get(index, 0));
    const bool is_wanted = status == Status::kLive && token >= batch_.start(index) + kHistory;
    const u32 wanted = __ballot_sync(kAllLanes, is_wanted);
    write_gates_of(first_token, wanted);
#pragma unroll
    for (int i = 0; i < TILE_TOKENS; ++i) {
      if (wanted >> i & 1) head_.write(first_token + i, {{rows[i], rows[i + 1], rows[i + 2]}}, rows[i + kHistory]);
    }

    fill_outputs(first_token, __ballot_sync(kAllLanes, exists && status == Status::kPadding), 0);
    fill_outputs(first_token, __ballot_sync(kAllLanes, status == Status::kSlotOutsidePool), kNan);
  }

 private:
  // Gives -1 for a token outside all sequences.
  __device__ int sequence_of(int token) const {
    int low = -1, high = batch_.sequences + 1;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (batch_.start(middle) <= token)
        low = middle;
      else
        high = middle;
    }
    return low < batch_.sequences ? low : -1;
  }

  __device__ History history_before(int token) const { return {{head_.input(token - 3), head_.input(token - 2), head_.input(token - 1)}}; }

  // In these two, bit i of `tokens` stands for first_token + i.
  __device__ void write_gates_of(int first_token, u32 tokens) const {
    if (head_.is_value() && tokens >> lane_id() & 1) write_gates(inputs_, first_token + lane_id(), head_.value_head());
  }

  __device__ void fill_outputs(int first_token, u32 tokens, u16 value) const {
    for (; tokens; tokens &= tokens - 1) head_.fill_output(first_token + __ffs(tokens) - 1, value);
  }

  const Inputs& inputs_;
  const Batch& batch_;
  const Head head_;
};

// It does not let the recurrence start early, whose long blocks would crowd on the multiprocessors that are free first.
extern "C" __global__ void __launch_bounds__(THREADS, 5) gdn_inputs(const __grid_constant__ Arguments arguments) {
  const int head = blockIdx.y * (THREADS / kLanes) + warp_id();
  const bool exists = head < arguments.workspace.heads();
  if (exists && blockIdx.x == 0) Head::prefetch_weights(arguments, head);
  ptx::wait_for_previous_kernel();
  if (!exists) return;
  const int tile = int(blockIdx.x) - arguments.batch.sequences;
  if (tile < 0)
    Writer(arguments, head).start_sequence(blockIdx.x);
  else
    Writer(arguments, head).continue_sequences(tile * TILE_TOKENS);
}
