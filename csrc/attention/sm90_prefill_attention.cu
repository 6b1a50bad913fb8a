// Causal attention on dense keys and values on sm_90, with the bits of paged_attention.cu. See prefill.cuh.
//
// Blocks are persistent, and draw tiles from a counter. One warpgroup fetches each tile's queries, and its first warp
// then streams the keys and values through a ring. Two more warpgroups take 64 rows each. Each of those weighs one
// step's scores while its previous step's values are summed. Making the two take turns on the tensor cores gains nothing.
#include "prefill.cuh"
#include "sm90_ptx.cuh"
#include "sm90_ring.cuh"

using namespace kernel_routes;

struct Arguments {
  ptx::TensorMap keys;  // [KV heads, tokens, head size]
  ptx::TensorMap values;
  PrefillBatch batch;
  u32 counter;
};

constexpr int kGroupThreads = 4 * kLanes;
constexpr int kKeyBoxes = HEAD_SIZE / kBoxSide;
constexpr int kValueBoxes = kValueColumns / kBoxSide;
constexpr int kProducerBarrier = 1;
using Ring = RingPosition<STAGES>;

struct Stage {
  StepBox keys[kKeyBoxes];
  StepBox values[kValueBoxes];
  StepBox ones;  // The wgmma reads them as further columns of the values.
};

struct Shared {
  Stage stages[STAGES];
  SharedQueries queries;
  ParkedSums parked[kQueryWarps];
  QueryTile tiles[2];  // One is in use while the next is fetched. An empty one ends the block.
  ptx::Barrier full[STAGES];
  ptx::Barrier empty[STAGES];
  ptx::Barrier queries_full;
  ptx::Barrier queries_empty;
  ptx::Barrier edge_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Each wraps back to zero. They belong to the module, so an engine's sleep mode cannot wipe them.
__device__ u32 drawn_tiles[COUNTERS];

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

__device__ void load_step(const Arguments& arguments, const QueryTile& tile, int position, Stage& stage, ptx::Barrier& landed) {
  const int token = position - tile.key_offset;
  landed.arrive_and_expect(sizeof(stage.keys) + sizeof(stage.values));
#pragma unroll
  for (int box = 0; box < kKeyBoxes; ++box) ptx::load_box_3d(&stage.keys[box], arguments.keys, box * kBoxSide, token, tile.kv_head, landed);
#pragma unroll
  for (int box = 0; box < kValueBoxes; ++box)
    ptx::load_box_3d(&stage.values[box], arguments.values, tile.first_column + box * kBoxSide, token, tile.kv_head, landed);
}

// A step at either end of a sequence holds its neighbours' values too, and zero times their NaN would be NaN.
__device__ void zero_foreign_values(const QueryTile& tile, int position, Stage& stage) {
#pragma unroll 1
  for (int chunk = lane_id(); chunk < kStepTokens * kLineChunks; chunk += kLanes) {
    const int key = position + chunk / kLineChunks;
    if (key >= tile.sequence_keys.begin && key < tile.sequence_keys.end) continue;
#pragma unroll
    for (StepBox& box : stage.values) reinterpret_cast<Words*>(box.bytes)[chunk] = {};
  }
  ptx::publish_to_copy_engine();
  __syncwarp();
}

__device__ void stream_steps(const Arguments& arguments, const QueryTile& tile, Ring& ring, int& edge_parity) {
#pragma unroll 1
  for (int position = tile.steps.begin; position < tile.steps.end; position += kStepTokens) {
    Stage& stage = shared().stages[ring.stage];
    ptx::Barrier& full = shared().full[ring.stage];
    const bool is_edge = position < tile.sequence_keys.begin || position + kStepTokens > tile.sequence_keys.end;
    shared().empty[ring.stage].wait(ring.parity ^ 1);
    __syncwarp();
    if (lane_id() == 0) load_step(arguments, tile, position, stage, is_edge ? shared().edge_landed : full);
    if (is_edge) {
      shared().edge_landed.wait(edge_parity);
      edge_parity ^= 1;
      zero_foreign_values(tile, position, stage);
      if (lane_id() == 0) full.arrive();
    }
    ring.advance();
  }
}

// Every block draws once for each tile that it is given, so the counter rises as often as there are tiles.
__device__ u32 draw_number(const Arguments& arguments) {
  return gridDim.x + atomicInc(&drawn_tiles[arguments.counter], arguments.batch.tiles - 1);
}

// Puts that tile into `slot`, or the next that has rows, or an empty one if none is left.
__device__ void publish_tile(const Arguments& arguments, u32 number, QueryTile& slot) {
  slot.rows = {};
#pragma unroll 1
  for (; number < arguments.batch.tiles; number = draw_number(arguments)) {
    find_tile(arguments.batch, number, slot);
    if (!slot.is_empty()) break;
  }
  shared().queries_full.arrive();
}

__device__ void produce(const Arguments& arguments) {
  const int warp = warp_id();
  Ring ring;
  int edge_parity = 0;
  if (threadIdx.x == 0) publish_tile(arguments, blockIdx.x, shared().tiles[0]);
#pragma unroll 1
  for (int parity = 0;; parity ^= 1) {
    QueryTile& tile = shared().tiles[parity];
    __syncwarp();
    ptx::sync_threads<kGroupThreads>(kProducerBarrier);
    if (tile.is_empty()) break;
    fetch_queries(arguments.batch, tile, shared().queries, warp * kLanes);
    shared().queries_full.arrive_after_copies();
    if (warp == 0) stream_steps(arguments, tile, ring, edge_parity);
    if (threadIdx.x == 0) {
      shared().queries_empty.wait(parity);
      publish_tile(arguments, draw_number(arguments), shared().tiles[parity ^ 1]);
    }
  }
  shared().queries_full.arrive();
}

__device__ __forceinline__ void start_scores(QueryWarp& warp, const Stage& stage) {
  const u64 keys = ptx::describe_operand(stage.keys, sizeof(StepBox));
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < HEAD_SIZE / kStepColumns; ++i) {
    const int offset = i / kTileSteps * sizeof(StepBox) + i % kTileSteps * kStepColumns * sizeof(u16);
    ptx::wgmma_from_registers<FP16>(warp.scores, warp.queries[i], keys + offset / sizeof(Words), i > 0);
  }
  ptx::wgmma_commit();
}

__device__ __forceinline__ void start_sums(QueryWarp& warp, const Stage& stage, bool continues_span) {
  const u64 values = ptx::describe_operand(stage.values, sizeof(StepBox));
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kStepTokens / kStepColumns; ++i) {
    const u64 operand = values + i * kStepColumns * kLineChunks;
    ptx::wgmma_from_registers<FP16, true>(warp.sums, warp.weights[i], operand, i > 0 || continues_span);
  }
  ptx::wgmma_commit();
}

__device__ __forceinline__ void finish_sums(QueryWarp& warp, int stage) {
  ptx::wgmma_wait<0>();
  ptx::pin(warp.sums);
  if (lane_id() == 0) shared().empty[stage].arrive();
}

__device__ __forceinline__ void round_weights(QueryWarp& warp) {
  warp.round_weights();
  ptx::pin(warp.sums);
#pragma unroll
  for (int i = 0; i < kStepTokens / kStepColumns; ++i) ptx::pin(warp.weights[i]);
}

__device__ __forceinline__ void attend(QueryWarp& warp, Range steps, Ring& ring) {
  shared().full[ring.stage].wait(ring.parity);
  start_scores(warp, shared().stages[ring.stage]);
  ptx::wgmma_wait<0>();
  ptx::pin(warp.scores);
  warp.weigh_scores(steps.begin);
  round_weights(warp);
  bool continues_span = false;
#pragma unroll 1
  for (int position = steps.begin + kStepTokens; position < steps.end; position += kStepTokens) {
    const int previous = ring.stage;
    ring.advance();
    shared().full[ring.stage].wait(ring.parity);
    start_scores(warp, shared().stages[ring.stage]);
    start_sums(warp, shared().stages[previous], continues_span);
    ptx::wgmma_wait<1>();
    ptx::pin(warp.scores);
    warp.weigh_scores(position);
    ptx::pin(warp.scores);
    // Each branch has a wait of its own. The assembler would move a common one up, ahead of the weighing.
    continues_span = !warp.starts_span(position);
    if (continues_span) {
      finish_sums(warp, previous);
      warp.rescale_sums();
    } else {
      finish_sums(warp, previous);
      warp.start_span(position);
    }
    round_weights(warp);
  }
  start_sums(warp, shared().stages[ring.stage], continues_span);
  finish_sums(warp, ring.stage);
  ring.advance();
}

__device__ void consume(const Arguments& arguments) {
  const int warp_number = warp_id() - kGroupThreads / kLanes;
  Ring ring;
#pragma unroll 1
  for (int parity = 0;; parity ^= 1) {
    shared().queries_full.wait(parity);
    const QueryTile& tile = shared().tiles[parity];
    if (tile.is_empty()) break;
    QueryWarp warp(arguments.batch, tile, shared().queries, shared().parked[warp_number], warp_number);
    shared().queries_empty.arrive();
    if (tile.steps.begin < tile.steps.end) attend(warp, tile.steps, ring);
    warp.write_output();
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(3 * kGroupThreads, 1) sm90_prefill_attention(const __grid_constant__ Arguments arguments) {
  if (threadIdx.x < STAGES) {
    shared().full[threadIdx.x].init(1);
    shared().empty[threadIdx.x].init(kQueryWarps);
  } else if (threadIdx.x == kLanes) {
    shared().queries_full.init(kGroupThreads + 1);
    shared().queries_empty.init(kQueryWarps * kLanes);
    shared().edge_landed.init(1);
    ptx::prefetch_map(arguments.keys);
    ptx::prefetch_map(arguments.values);
  }
  for (Stage& stage : shared().stages) {
    for (int chunk = threadIdx.x; chunk < kStepTokens * kLineChunks; chunk += 3 * kGroupThreads)
      reinterpret_cast<Words*>(stage.ones.bytes)[chunk] = {{kPairOfOnes, kPairOfOnes, kPairOfOnes, kPairOfOnes}};
  }
  ptx::publish_to_copy_engine();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (warp_id() < kGroupThreads / kLanes) {
    ptx::decrease_registers<40>();
    produce(arguments);
  } else {
    ptx::increase_registers<232>();
    consume(arguments);
  }
}
