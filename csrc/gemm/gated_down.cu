// The gated residual's down projection, injection and SiLU, for one tile of tokens.
// kernels/gemm/gated_gemm.py sets the macros.
//
// The weight has too few rows to fill a GPU, so SPLITS blocks share each row tile, a subtree of K
// each. They leave their sums in an inbox, and the last one finishes the tree.
#include "core.cuh"
#include "gated_residual.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;
using Block = Core<Element, SEGMENTS, ROW_TILES, TOKENS, STAGES, ALIGNED>;

constexpr int kOutputs = TOKENS * Block::kRows;
static_assert(Block::kSharedBytes + (CLUSTER ? SPLITS * kOutputs * sizeof(float) : 0) == SHARED_BYTES);

struct Arguments {
  Matrix x, weight;
  DownOutputs outputs;
  float* inboxes;  // Without a cluster: one for each row tile, and the first of as many counters.
  u32 first_counter;
};

#if CLUSTER
#define GROUPING __cluster_dims__(SPLITS, 1, 1)

// In the last block's shared memory, which exists once the whole cluster has started.
__device__ inline float* open_inbox(const Arguments&, int) {
  ptx::wait_for_cluster();
  return static_cast<float*>(ptx::in_block(ptx::shared_memory() + Block::kSharedBytes, SPLITS - 1));
}

__device__ inline bool is_last_to_arrive(const Arguments&, int) {
  ptx::arrive_at_cluster<true>();
  ptx::wait_for_cluster();
  return blockIdx.x % SPLITS == SPLITS - 1;
}
#else
#define GROUPING

// Each wraps back to zero. They belong to the module, so an engine's sleep mode cannot wipe them.
__device__ u32 arrivals[COUNTERS];

__device__ inline float* open_inbox(const Arguments& arguments, int row_block) {
  return arguments.inboxes + i64(row_block) * SPLITS * kOutputs;
}

__device__ inline bool is_last_to_arrive(const Arguments& arguments, int row_block) {
  u32* counter = &arrivals[(arguments.first_counter + row_block) % COUNTERS];
  __threadfence();
  __syncthreads();
  const bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, SPLITS - 1) == SPLITS - 1);
  __threadfence();
  return is_last;
}
#endif

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1) GROUPING
    gated_down(const __grid_constant__ Arguments arguments) {
  if constexpr (CLUSTER) ptx::arrive_at_cluster<false>();
  const int row_block = blockIdx.x / SPLITS, split = blockIdx.x % SPLITS, first_row = row_block * Block::kRows;
  Block block(arguments.x, row_block, 0, split * SEGMENTS + warp_id(), SPLITS * SEGMENTS);
  block.accumulate<PlainReader<ALIGNED, EARLY>>(arguments.weight);

  float* inbox = open_inbox(arguments, row_block);
  block.reduce(arguments.weight.rows, [&](int token, int row, float sum) {
    inbox[split * kOutputs + token * Block::kRows + row - first_row] = sum;
  });
  if (!is_last_to_arrive(arguments, row_block)) return;
#pragma unroll 1
  for (int i = threadIdx.x; i < arguments.x.rows * Block::kRows; i += Block::kThreads) {
    const int row = first_row + i % Block::kRows;
    if (row < arguments.weight.rows)
      arguments.outputs.store<Element>(i / Block::kRows, row, sum_tree<SPLITS>(inbox + i, kOutputs));
  }
}
