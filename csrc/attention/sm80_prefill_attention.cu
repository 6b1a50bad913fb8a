// Causal attention on dense keys and values from sm_80, with the bits of paged_attention.cu. See prefill.cuh.
//
// A block takes one tile of queries. Once those are in registers, their shared memory becomes a ring of steps.
#include "prefill.cuh"

using namespace kernel_routes;

struct Arguments {
  PrefillBatch batch;
  Heads keys;
  Heads values;
};

constexpr int kThreads = kQueryWarps * kLanes;
constexpr int kStages = STAGES;

struct Stage {
  StepBox keys[HEAD_SIZE / kBoxSide];
  StepBox values[kValueColumns / kBoxSide];
};

struct SharedMemory {
  union {
    SharedQueries queries;
    Stage stages[kStages];
  };
  ParkedSums parked[kQueryWarps];
  QueryTile tile;  // There are no registers for it.
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// Positions that the sequence lacks read as zeros, since zero times another sequence's NaN would be NaN.
template <int kBoxes>
__device__ void fetch_boxes(StepBox (&boxes)[kBoxes], const Heads& heads, const QueryTile& tile, int position, int first_column) {
  const int chunk = threadIdx.x % kLineChunks;
#pragma unroll
  for (int first_line = 0; first_line < kStepTokens; first_line += kThreads / kLineChunks) {
    const int line = first_line + threadIdx.x / kLineChunks;
    const bool exists = position + line >= tile.sequence_keys.begin && position + line < tile.sequence_keys.end;
    const int token = exists ? position + line - tile.key_offset : 0;
    const u16* source = heads.row(token, tile.kv_head) + first_column + chunk * kChunkValues;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) ptx::copy_async(boxes[box].bytes + swizzled(line, chunk), source + box * kBoxSide, exists);
  }
}

__device__ void fetch_step(const Arguments& arguments, const QueryTile& tile, int position, Stage& stage) {
  if (position < tile.steps.end) {
    fetch_boxes(stage.keys, arguments.keys, tile, position, 0);
    fetch_boxes(stage.values, arguments.values, tile, position, tile.first_column);
  }
  ptx::commit_copies();
}

__device__ inline void multiply_into(float* sums, const Words& a, u32 b0, u32 b1) {
  ptx::mma_16x8x16<FP16>(*reinterpret_cast<float (*)[4]>(sums), a, b0, b1);
}

__device__ __forceinline__ void score_keys(QueryWarp& warp, const Stage& stage) {
#pragma unroll
  for (int i = 0; i < QueryWarp::kScores; ++i) warp.scores[i] = 0;
#pragma unroll
  for (int column = 0; column < HEAD_SIZE; column += 2 * kStepColumns) {
    const char* lane_keys = stage.keys[column / kBoxSide].bytes + swizzled(lane_id() % 8, column % kBoxSide / kChunkValues + lane_id() / 8);
#pragma unroll
    for (int key = 0; key < kStepTokens; key += 8) {
      const Words keys = ptx::load_matrices(lane_keys + key * kLineBytes);
      multiply_into(warp.scores + key / 2, warp.queries[column / kStepColumns], keys[0], keys[1]);
      multiply_into(warp.scores + key / 2, warp.queries[column / kStepColumns + 1], keys[2], keys[3]);
    }
  }
}

__device__ __forceinline__ void sum_values(QueryWarp& warp, const Stage& stage) {
#pragma unroll
  for (int key = 0; key < kStepTokens; key += kStepColumns) {
    const Words& weights = warp.weights[key / kStepColumns];
#pragma unroll
    for (int column = 0; column < kValueColumns; column += 16) {
      const int offset = swizzled(lane_id() % 16, column % kBoxSide / kChunkValues + lane_id() / 16);
      const Words values = ptx::load_matrices<true>(stage.values[column / kBoxSide].bytes + offset + key * kLineBytes);
      multiply_into(warp.sums + column / 2, weights, values[0], values[1]);
      multiply_into(warp.sums + column / 2 + 4, weights, values[2], values[3]);
    }
    multiply_into(warp.sums + QueryWarp::kColumnSums, weights, kPairOfOnes, kPairOfOnes);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) sm80_prefill_attention(const __grid_constant__ Arguments arguments) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(ptx::shared_memory());
  if (threadIdx.x == 0) find_tile(arguments.batch, blockIdx.x, shared.tile);
  __syncthreads();
  const QueryTile& tile = shared.tile;
  if (tile.is_empty()) return;

  const int warp_number = warp_id();
  if (warp_number < kQueryRows / kLanes) fetch_queries(arguments.batch, tile, shared.queries, warp_number * kLanes);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
  QueryWarp warp(arguments.batch, tile, shared.queries, shared.parked[warp_number], warp_number);
  __syncthreads();

#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) fetch_step(arguments, tile, tile.steps.begin + stage * kStepTokens, shared.stages[stage]);
  const bool has_rows = tile.rows.begin + warp_number * kTileRows < tile.rows.end;
  int stage = 0;
  int free_stage = kStages - 1;
#pragma unroll 1
  for (int position = tile.steps.begin; position < tile.steps.end; position += kStepTokens) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch_step(arguments, tile, position + (kStages - 1) * kStepTokens, shared.stages[free_stage]);
    if (has_rows) {
      score_keys(warp, shared.stages[stage]);
      warp.weigh_scores(position);
      if (warp.starts_span(position)) {
        warp.start_span(position);
        warp.clear_sums();
      } else {
        warp.rescale_sums();
      }
      warp.round_weights();
      sum_values(warp, shared.stages[stage]);
    }
    free_stage = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  warp.write_output();
}
