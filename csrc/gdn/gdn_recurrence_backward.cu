// The gradients of the gated delta rule over whole sequences, by four scans that keep no state in memory.
//
// With e = v - decay * (S k), the step is S = decay * S + beta * e k^T. Let D be the gradient of that S, and
// `pull` the output's. Going back, D += pull q^T, then du = D k, and then D = decay * (D - beta * du k^T).
//
// The first launch holds S and D by value column, and gives e and du. The second, BY_KEY, knows those, and so can
// hold both by key column. It gives dq = S^T pull, and the two terms of dk = beta * (D^T e - (decay * S)^T du).
// In each launch, blockIdx.y says which state a block scans: S forwards, or D backwards.
#include "gdn_lanes.cuh"

using namespace kernel_routes;
using namespace kernel_routes::gdn;

constexpr int kRows = 2;  // Of the state, in each lane.
constexpr int kWarps = THREADS / kLanes;
constexpr int kBlockRows = kWarps * kGroups * kRows;
constexpr int kHeadBlocks = kHeadSize / kBlockRows;
constexpr int kChunk = 16;

// All but the workspace are FP32 [tokens][value heads][kHeadSize].
struct Arguments {
  Batch batch;
  Workspace workspace;
  const float* pull;
  float* e;
  float* du;
  float* dq;
  float* dk_added;
  float* dk_subtracted;
};

using Rows = Floats<kRows>;

// By value, the vectors are k and q, and the rows have a value of v and of pull.
// By key, the vectors are e, du and pull, and the rows have a value of k and of q.
struct Token {
  Four vectors[3][kHeadSize / 4];
  Rows of_rows[2][kBlockRows / kRows];
  Gates gates;
};
static_assert(sizeof(Token[2][kChunk]) <= SHARED_SIZE);

template <bool kBackwards>
class Scan {
 public:
  __device__ Scan(const Arguments& arguments, Range tokens, int head, int first_row)
      : arguments_(arguments), tokens_(tokens), head_(head), first_row_(first_row), group_(warp_id() * kGroups + group_of_lane()) {}

  __device__ void run() {
    auto* stages = reinterpret_cast<Token(*)[kChunk]>(ptx::shared_memory());
    const int steps = tokens_.end - tokens_.begin;
    fetch(stages[0], 0);
    for (int first = 0, stage = 0; first < steps; first += kChunk, stage ^= 1) {
      ptx::wait_for_copies<0>();
      __syncthreads();
      fetch(stages[stage ^ 1], first + kChunk);
      const int count = min(kChunk, steps - first);
#pragma unroll 4
      for (int i = 0; i < count; ++i) step(stages[stage][i], place(token_at(first + i)) + first_row_ + group_ * kRows);
    }
  }

 private:
  __device__ int token_at(int step) const { return kBackwards ? tokens_.end - 1 - step : tokens_.begin + step; }
  __device__ i64 place(int token) const { return (i64(token) * arguments_.workspace.value_heads + head_) * kHeadSize; }

  // Each warp copies whole tokens.
  __device__ void fetch(Token* stage, int first_step) const {
    const Workspace& workspace = arguments_.workspace;
    constexpr int kRowPieces = kBlockRows / 4;
    const int lane = lane_id();
    const int count = min(kChunk, tokens_.end - tokens_.begin - first_step);
    for (int i = threadIdx.x / kLanes; i < count; i += kWarps) {
      const int token = token_at(first_step + i);
      const float* row = workspace.row(token);
      const float* q = row + workspace.q_offset(head_);
      const float* k = row + workspace.k_offset(head_);
      const float* pull = arguments_.pull + place(token);
      ptx::copy_async(stage[i].vectors[0] + lane, (BY_KEY ? arguments_.e + place(token) : k) + 4 * lane);
      ptx::copy_async(stage[i].vectors[1] + lane, (BY_KEY ? arguments_.du + place(token) : q) + 4 * lane);
      if constexpr (BY_KEY) ptx::copy_async(stage[i].vectors[2] + lane, pull + 4 * lane);

      const float* first = BY_KEY ? k : row + workspace.v_offset(head_);
      const float* second = BY_KEY ? q : pull;
      const float* source = (lane < kRowPieces ? first : second) + first_row_ + lane % kRowPieces * 4;
      if (lane == 2 * kRowPieces) source = row + workspace.gates_offset(head_);
      if (lane <= 2 * kRowPieces) ptx::copy_async(reinterpret_cast<Four*>(stage[i].of_rows) + lane, source);
    }
    ptx::commit_copies();
  }

  __device__ Rows dot(const Part& vector) const { return sum_over_parts(partial_dots(state_, vector)); }

  // state += (factor * of_rows) vector^T
  __device__ void add(float factor, const Rows& of_rows, const Part& vector) {
#pragma unroll
    for (int r = 0; r < kRows; ++r)
#pragma unroll
      for (int i = 0; i < kPartSize; ++i) state_[r][i] = fmaf(factor * of_rows[r], vector[i], state_[r][i]);
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int r = 0; r < kRows; ++r)
#pragma unroll
      for (int i = 0; i < kPartSize; ++i) state_[r][i] *= factor;
  }

  __device__ static void write(float* place, const Rows& values, float factor = 1) {
    Rows scaled;
#pragma unroll
    for (int r = 0; r < kRows; ++r) scaled[r] = factor * values[r];
    if (part_of_lane() == 0) *reinterpret_cast<Rows*>(place) = scaled;
  }

  __device__ void step(const Token& token, i64 out) {
    const auto [decay, beta] = token.gates;
    const Rows first = token.of_rows[0][group_], second = token.of_rows[1][group_];
    if constexpr (BY_KEY) {
      const Part e = read_part(token.vectors[0]), du = read_part(token.vectors[1]), pull = read_part(token.vectors[2]);
      const Rows &k = first, &q = second;
      if constexpr (kBackwards) {
        add(1, q, pull);
        write(arguments_.dk_added + out, dot(e), beta);
        add(-beta, k, du);
        scale(decay);
      } else {
        scale(decay);
        write(arguments_.dk_subtracted + out, dot(du), beta);
        add(beta, k, e);
        write(arguments_.dq + out, dot(pull));
      }
    } else {
      const Part k = read_part(token.vectors[0]);
      const Rows &v = first, &pull = second;
      if constexpr (kBackwards) {
        add(1, pull, read_part(token.vectors[1]));
        const Rows du = dot(k);
        write(arguments_.du + out, du);
        add(-beta, du, k);
        scale(decay);
      } else {
        Rows e = dot(k);
#pragma unroll
        for (int r = 0; r < kRows; ++r) e[r] = fmaf(-decay, e[r], v[r]);
        write(arguments_.e + out, e);
        scale(decay);
        add(beta, e, k);
      }
    }
  }

  const Arguments& arguments_;
  const Range tokens_;
  const int head_;
  const int first_row_;
  const int group_;
  Part state_[kRows] = {};
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) gdn_recurrence_backward(const __grid_constant__ Arguments arguments) {
  ptx::wait_for_previous_kernel();
  const int sequence_blocks = arguments.workspace.value_heads * kHeadBlocks;
  const Range tokens = arguments.batch[blockIdx.x / sequence_blocks].tokens;
  const int head = blockIdx.x % sequence_blocks / kHeadBlocks;
  const int first_row = blockIdx.x % kHeadBlocks * kBlockRows;
  if (blockIdx.y == 0)
    Scan<false>(arguments, tokens, head, first_row).run();
  else
    Scan<true>(arguments, tokens, head, first_row).run();
}
