// Attention of a few query tokens a sequence on a paged KV cache, packed or plain, in the order of softmax.cuh.
//
// Keys and values take the wide side of the mma, and rows of queries the narrow one. A block is a pipeline of four kinds
// of warp, through which each step passes in turn: loaders, scorers, weighers and accumulators. So it keeps one chain of
// sums, as a prefill kernel does, and yet has a multiprocessor's worth of work in flight.
//
// The schedule and the block table are read before the previous kernel has ended, so they must be older than it.
#include "paged_accumulator.cuh"
#include "paged_loader.cuh"
#include "paged_scorer.cuh"
#include "paged_weigher.cuh"

using namespace kernel_routes;

constexpr int kFirstScorer = accumulator::kWarps;
constexpr int kFirstLoader = kFirstScorer + scorer::kWarps;
constexpr int kFirstWeigher = kFirstLoader + loader::kWarps;
static_assert(THREADS == (kFirstWeigher + weigher::kWarps) * kLanes);

// A higher bound means fewer registers, which leaves room for the merge kernel to wait beside this one.
constexpr int kBoundThreads = kRowTiles <= 2 && kRowTiles * kHeadSize <= 256 ? 640 : THREADS;

extern "C" __global__ void __launch_bounds__(kBoundThreads, 1) paged_attention(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const int warp = warp_id();
  const WorkItem first_item = arguments.schedule.first_items[blockIdx.x];
  if (warp < kStages && lane_id() == 0) {
    Stage& stage = Ring{warp}.stage();
    stage.requested.init(1);
    stage.landed.init(1);
    stage.loaded.init(kLanes);
    stage.released.init((scorer::kTeamWarps + accumulator::kWarps) * kLanes);
    stage.scored.init(scorer::kTeamWarps * kLanes);
    stage.weighted.init(weigher::kWarps * kLanes);
    stage.consumed.init(accumulator::kWarps * kLanes);
  }
  __syncthreads();

  if (first_item.result == Result::kNone) {
    // Even with no work, this kernel must not end before the previous one.
    if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
    return;
  }
  if (warp < kFirstScorer)
    accumulator::run(arguments, first_item, warp);
  else if (warp < kFirstLoader)
    scorer::run(arguments, first_item, warp - kFirstScorer);
  else if (warp < kFirstWeigher)
    loader::run(arguments, first_item, warp - kFirstLoader);
  else
    weigher::run(arguments, first_item, warp - kFirstWeigher);
  ptx::wait_for_previous_kernel();
}
