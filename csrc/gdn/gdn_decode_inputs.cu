// gdn_inputs.cu for a batch with no more tokens than sequences, whose latency is what counts.
//
// A warp walks one head of one sequence. In the warps after the last head, each lane takes a value head's gates.
#include "gdn_head.cuh"

using namespace kernel_routes;
using namespace kernel_routes::gdn;

using Arguments = Inputs;

__device__ void walk_head(const Head& head, const Sequence& sequence) {
  Quad input = head.input(sequence.tokens.begin);
  History history = head.load_history(sequence);
#pragma unroll 1
  for (int i = sequence.first_span(); i < Sequence::kSpans; ++i) {
    const Span span = sequence.span(i);
#pragma unroll 1
    for (int token = span.tokens.begin; token < span.tokens.end; ++token) {
      if (token > sequence.tokens.begin) input = head.input(token);
      history = head.write(token, history, input);
    }
    head.save_history(history, span.slot);
  }
}

__device__ void run_head(const Head& head, const Batch& batch, int index) {
  const Range all{batch.start(0), batch.start(batch.sequences)};
  const Sequence sequence = batch[index];
  if (sequence.has_work()) walk_head(head, sequence);
  if (sequence.status != Status::kLive) {
#pragma unroll 1
    for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token)
      head.fill_output(token, sequence.status == Status::kPadding ? 0 : kNan);
  }
  // The warp also stands for the token of its sequence's number, which may lie in no sequence.
  if (index < batch.tokens && (index < all.begin || index >= all.end)) head.fill_output(index, 0);
}

__device__ void run_gates(const Inputs& inputs, int index, int value_head) {
  const Sequence sequence = inputs.batch[index];
  if (!sequence.has_work() || value_head >= inputs.workspace.value_heads) return;
#pragma unroll 1
  for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token) write_gates(inputs, token, value_head);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) gdn_decode_inputs(const __grid_constant__ Arguments arguments) {
  const int index = blockIdx.y;
  const int head = blockIdx.x * (THREADS / kLanes) + warp_id();
  const int past_heads = head - arguments.workspace.heads();
  if (past_heads < 0 && index == 0) Head::prefetch_weights(arguments, head);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // Only after the wait, since the recurrence reads its states before its own.
  if (past_heads < 0)
    run_head(Head(arguments, head), arguments.batch, index);
  else
    run_gates(arguments, index, past_heads * kLanes + lane_id());
}
