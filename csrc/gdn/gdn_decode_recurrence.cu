// gdn_recurrence.cu for short sequences, where moving the states is all the work. The bits are the same.
//
// Each warp works alone on a few value columns of one head, and reads its operands straight from the workspace.
// Neighbouring lanes share a column, so that they read whole lines of the state.
#include "gdn_lanes.cuh"

using namespace kernel_routes;
using namespace kernel_routes::gdn;

using Element = Choose<FP16, Fp16, Bf16>;
using Arguments = RecurrenceArguments;
using Columns = Floats<COLUMNS>;

struct alignas(2 * COLUMNS) Outputs {
  u16 value[COLUMNS];
};

class Strip {
 public:
  // Columns are counted through all the heads.
  __device__ Strip(const Arguments& arguments, int first_column)
      : arguments_(arguments),
        column_(first_column + lane_id() / kParts * COLUMNS),
        part_(lane_id() % kParts),
        q_offset_(arguments.workspace.q_offset(first_column / kHeadSize)) {}

  __device__ void load(i64 slot) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
      for (int i = 0; i < kPartSize / 4; ++i) state_[c].four[i] = __builtin_bit_cast(Four, ptx::load_from_l2(stored(slot, c) + i * kParts));
  }

  __device__ void save(i64 slot) const {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
      for (int i = 0; i < kPartSize / 4; ++i) stored(slot, c)[i * kParts] = state_[c].four[i];
  }

  __device__ void step(int token) {
    const Workspace& workspace = arguments_.workspace;
    const float* row = workspace.row(token);
    const Part q = read_part(reinterpret_cast<const Four*>(row + q_offset_), part_);
    const Part k = read_part(reinterpret_cast<const Four*>(row + q_offset_ + workspace.key_heads * kHeadSize), part_);
    const Columns v = *reinterpret_cast<const Columns*>(row + workspace.v_offset(0) + column_);
    const Gates gates = *reinterpret_cast<const Gates*>(row + workspace.gates_offset(column_ / kHeadSize));

    apply_delta_rule(state_, sum_over_parts<1>(partial_dots(state_, k)), k, v, gates);
    const Columns sums = sum_over_parts<1>(partial_dots(state_, q));
    Outputs outputs;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) outputs.value[c] = Element::round(sums[c]);
    if (part_ == 0) *reinterpret_cast<Outputs*>(arguments_.out + i64(token) * workspace.value_heads * kHeadSize + column_) = outputs;
  }

 private:
  __device__ Four* stored(i64 slot, int c) const {
    return reinterpret_cast<Four*>(arguments_.states + slot * arguments_.slot_stride + (column_ + c) * kHeadSize) + part_;
  }

  const Arguments& arguments_;
  const int column_;
  const int part_;
  const int q_offset_;
  Part state_[COLUMNS] = {};
};

extern "C" __global__ void __launch_bounds__(WARPS * kLanes, MIN_BLOCKS) gdn_decode_recurrence(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  // Only gdn_decode_inputs may still be running, and it writes neither the batch nor these states.
  const Sequence sequence = arguments.batch[blockIdx.y];
  Strip strip(arguments, (blockIdx.x * WARPS + warp_id()) * kGroups * COLUMNS);
  if (sequence.has_work() && sequence.resumes) strip.load(sequence.slot);
  ptx::wait_for_previous_kernel();
  if (!sequence.has_work()) return;

#pragma unroll 1
  for (int i = sequence.first_span(); i < Sequence::kSpans; ++i) {
    const Span span = sequence.span(i);
#pragma unroll 1
    for (int token = span.tokens.begin; token < span.tokens.end; ++token) strip.step(token);
    strip.save(span.slot);
  }
}
