// The gated delta rule, token by token, with the state in registers. gdn_batch.cuh gives the step.
//
// A block takes some value columns of one head of one sequence. gdn_lanes.cuh gives the order of summation,
// which no macro changes.
//
// A step's latency sets the speed: S k must cross the lanes before S can change. So the previous token's S q
// is computed during those shuffles, and its parts meet in shared memory, once for a chunk of tokens.
#include "gdn_lanes.cuh"
#include "segments.cuh"

using namespace kernel_routes;
using namespace kernel_routes::gdn;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kWarpColumns = kGroups * COLUMNS;
constexpr int kBlockColumns = WARPS * kWarpColumns;
constexpr int kHeadBlocks = kHeadSize / kBlockColumns;

using Arguments = RecurrenceArguments;
using Columns = Floats<COLUMNS>;

// What a block needs of one token.
struct Token {
  Four q[kHeadSize / 4];
  Four k[kHeadSize / 4];
  Columns v[kBlockColumns / COLUMNS];
  Gates gates;
};

// The lanes' parts of one token's S q. The padding spreads tokens over the banks.
struct Partials {
  Columns of_lane[kLanes + kGroups];
};

struct Shared {
  Token stages[STAGES][CHUNK];
  Token overrun;  // The loop reads one token ahead.
  Partials partials[WARPS][1 + CHUNK];
};
static_assert(sizeof(Shared) <= SHARED_SIZE);

struct alignas(2 * COLUMNS) Outputs {
  u16 value[COLUMNS];
};

class Recurrence {
 public:
  __device__ Recurrence(const Arguments& arguments, int head, int first_column)
      : arguments_(arguments),
        shared_(*reinterpret_cast<Shared*>(ptx::shared_memory())),
        head_(head),
        first_column_(first_column),
        warp_(warp_id()),
        group_(warp_ * kGroups + group_of_lane()) {}

  __device__ void load(i64 slot) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
      for (int i = 0; i < kPartSize / 4; ++i)
        state_[c].four[i] = __builtin_bit_cast(Four, ptx::load_from_l2(stored(slot, c) + i * kParts));
  }

  __device__ void save(i64 slot) const {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
      for (int i = 0; i < kPartSize / 4; ++i) stored(slot, c)[i * kParts] = state_[c].four[i];
  }

  __device__ void run(Range tokens) {
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, tokens.begin + stage * CHUNK, tokens.end);
    int stage = 0;
    for (int first = tokens.begin; first < tokens.end; first += CHUNK) {
      ptx::wait_for_copies<STAGES - 2>();
      __syncthreads();
      fetch((stage + STAGES - 1) % STAGES, first + (STAGES - 1) * CHUNK, tokens.end);
      const int count = min(CHUNK, tokens.end - first);
      step_through(shared_.stages[stage], count);
      __syncwarp();
      write_outputs(first, count);
      stage = (stage + 1) % STAGES;
    }
  }

 private:
  __device__ Four* stored(i64 slot, int c) const {
    const int row = head_ * kHeadSize + first_column_ + group_ * COLUMNS + c;
    return reinterpret_cast<Four*>(arguments_.states + slot * arguments_.slot_stride + row * kHeadSize) + part_of_lane();
  }

  // Each warp copies whole tokens.
  __device__ void fetch(int stage, int first, int end) const {
    const Workspace& workspace = arguments_.workspace;
    constexpr int kValuePieces = kBlockColumns / 4;
    static_assert(kValuePieces < kLanes);
    const int lane = lane_id();
    const int q_offset = workspace.q_offset(head_) + 4 * lane;
    const int k_offset = workspace.k_offset(head_) + 4 * lane;
    const int v_offset = workspace.v_offset(head_) + first_column_ + 4 * lane;
    const int rest_offset = lane < kValuePieces ? v_offset : workspace.gates_offset(head_);
#pragma unroll
    for (int i = 0; i < ceil_div(CHUNK, WARPS); ++i) {
      const int t = i * WARPS + warp_;
      if (t >= CHUNK || first + t >= end) break;
      const float* row = workspace.row(first + t);
      Token& token = shared_.stages[stage][t];
      ptx::copy_async(token.q + lane, row + q_offset);
      ptx::copy_async(token.k + lane, row + k_offset);
      if (lane <= kValuePieces) ptx::copy_async(reinterpret_cast<Four*>(token.v) + lane, row + rest_offset);
    }
    ptx::commit_copies();
  }

  // What a step has in registers when it starts.
  struct Step {
    Part k, previous_q;
    Gates gates;
    Columns v, recalled;  // This lane's part of S k.
  };

  __device__ Step first_step(const Token& token) const {
    const Part k = read_part(token.k);
    return {k, k, token.gates, token.v[group_], partial_dots(state_, k)};
  }

  __device__ Step advance(const Step& step, const Token* token, Partials& previous_out) {
    Step next{read_part(token[1].k), read_part(token->q), token[1].gates, token[1].v[group_]};
    const Columns recalled = sum_over_parts(step.recalled);
    previous_out.of_lane[lane_id()] = partial_dots(state_, step.previous_q);
    apply_delta_rule(state_, recalled, step.k, step.v, step.gates);
    next.recalled = partial_dots(state_, next.k);
    return next;
  }

  // Leaves token t's parts of S q in partials[1 + t].
  __device__ void step_through(const Token* tokens, int count) {
    Partials* partials = shared_.partials[warp_];
    Step step = first_step(tokens[0]);
    int t = 0;
#pragma unroll 1
    for (; t + UNROLL <= count; t += UNROLL) {
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        step = advance(step, tokens + t + i, partials[t + i]);
      }
    }
#pragma unroll 1
    for (; t < count; ++t) step = advance(step, tokens + t, partials[t]);
    partials[count].of_lane[lane_id()] = partial_dots(state_, step.previous_q);
  }

  __device__ void write_outputs(int first, int count) const {
    const int group = group_of_lane();
    const int column = first_column_ + warp_ * kWarpColumns + group * COLUMNS;
#pragma unroll
    for (int round = 0; round < ceil_div(CHUNK, kParts); ++round) {
      const int t = round * kParts + part_of_lane();
      Columns sums[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        sums[part] = shared_.partials[warp_][1 + min(t, CHUNK - 1)].of_lane[part * kGroups + group];
      Outputs outputs;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) outputs.value[c] = Element::round(sum_tree<kParts>(&sums[0][c], COLUMNS));
      const i64 row = i64(first + t) * arguments_.workspace.value_heads + head_;
      if (t < count) *reinterpret_cast<Outputs*>(arguments_.out + row * kHeadSize + column) = outputs;
    }
  }

  const Arguments& arguments_;
  Shared& shared_;
  const int head_;
  const int first_column_;
  const int warp_;
  const int group_;
  Part state_[COLUMNS] = {};
};

extern "C" __global__ void __launch_bounds__(WARPS * kLanes, 1) gdn_recurrence(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  // The engines put their prompts last, and the longest work should start first.
  const int sequence_blocks = arguments.workspace.value_heads * kHeadBlocks;
  const int index = arguments.batch.sequences - 1 - blockIdx.x / sequence_blocks;
  const int block = blockIdx.x % sequence_blocks;
  Recurrence recurrence(arguments, block / kHeadBlocks, block % kHeadBlocks * kBlockColumns);

  // Only gdn_inputs may still be running, and it writes neither the batch nor these states.
  const Sequence sequence = arguments.batch[index];
  if (sequence.has_work() && sequence.resumes) recurrence.load(sequence.slot);
  ptx::wait_for_previous_kernel();
  if (!sequence.has_work()) return;

#pragma unroll 1
  for (int i = sequence.first_span(); i < Sequence::kSpans; ++i) {
    const Span span = sequence.span(i);
    recurrence.run(span.tokens);
    if (arguments.states) recurrence.save(span.slot);
    if (i == 0) __syncthreads();
  }
}
