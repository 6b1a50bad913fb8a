// A counting sort of the slots by expert, which fills in the tables of routing.cuh.
//
// Every block counts all slots and places its own share, so blocks never meet. Integer atomics decide
// the order within an expert, on which no bit of a row depends.
#include "routing.cuh"

using namespace kernel_routes;

constexpr int kWarps = THREADS / kLanes, kAtOnce = 8;
constexpr int kWidthStep = 64;  // Between the widths of wgmma that long runs take.

struct Arguments {
  Routing routing;
  int run_rows;  // The most in a run.
  int block_slots;
};

struct Shared {
  u32 counts[EXPERTS];
  u32 next_rows[EXPERTS];  // At first, the counts of the slots before this block's.
  u32 warp_totals[2][kWarps];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Calls visit(slot, expert). No branch lies between the loads of ids, so they are in flight together.
template <class Id, class Visit>
__device__ void for_each_slot_by(const Routing& routing, Range slots, Visit visit) {
#pragma unroll 1
  for (int first = slots.begin + threadIdx.x; first < slots.end; first += kAtOnce * THREADS) {
    i64 ids[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) ids[i] = routing.id_of<Id>(min(first + i * THREADS, slots.end - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i * THREADS < slots.end) visit(first + i * THREADS, routing.expert_with(ids[i]));
  }
}

template <class Visit>
__device__ void for_each_slot(const Routing& routing, Range slots, Visit visit) {
  if (routing.ids_are_wide)
    for_each_slot_by<i64>(routing, slots, visit);
  else
    for_each_slot_by<int>(routing, slots, visit);
}

__device__ u32 sum_up_to_lane(u32 value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const u32 below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += below;
  }
  return value;
}

// Replaces each value by `totals` plus those of the threads before, and adds the block's to `totals`.
__device__ void scan(Shared& shared, u32 (&values)[2], u32 (&totals)[2]) {
  const int warp = warp_id();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 sum = sum_up_to_lane(values[i]);
    if (lane_id() == kLanes - 1) shared.warp_totals[i][warp] = sum;
    values[i] = sum - values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 own = lane_id() < kWarps ? shared.warp_totals[i][lane_id()] : 0, sum = sum_up_to_lane(own);
    values[i] += totals[i] + __shfl_sync(kAllLanes, sum - own, warp);
    totals[i] += __shfl_sync(kAllLanes, sum, kLanes - 1);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) experts_sort(const __grid_constant__ Arguments arguments) {
  const Routing& routing = arguments.routing;
  Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  const int begin = blockIdx.x * arguments.block_slots;
  for (int expert = threadIdx.x; expert < routing.experts; expert += THREADS) shared.counts[expert] = shared.next_rows[expert] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  for_each_slot(routing, {0, routing.slots}, [&](int slot, int expert) {
    if (expert != kNone) atomicAdd((slot < begin ? shared.next_rows : shared.counts) + expert, 1);
  });
  __syncthreads();

  u32 totals[2] = {};
#pragma unroll 1
  for (int first = 0; first < routing.experts; first += THREADS) {
    const int expert = first + threadIdx.x;
    const int rows = expert < routing.experts ? shared.counts[expert] + shared.next_rows[expert] : 0;
    const int runs = ceil_div(rows, arguments.run_rows);
    u32 starts[2] = {u32(rows), u32(runs)};
    scan(shared, starts, totals);
    if (rows) shared.next_rows[expert] += starts[0];
    if (rows && blockIdx.x == 0) {
      // Runs of like length, since a short one costs nearly as much as a long one.
      const int unit = min(arguments.run_rows, kWidthStep), length = ceil_div(rows, runs * unit) * unit;
      for (int i = 0; i < runs; ++i) routing.runs[starts[1] + i] = {expert, int(starts[0]) + i * length, min(length, rows - i * length)};
    }
    __syncthreads();
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    *routing.run_count = totals[1];
    *routing.dealt_tiles(true) = 0;
    *routing.dealt_tiles(false) = 0;
  }

  for_each_slot(routing, {begin, min(begin + arguments.block_slots, routing.slots)}, [&](int slot, int expert) {
    const int row = expert == kNone ? kNone : int(atomicAdd(shared.next_rows + expert, 1));
    routing.row_of_slot[slot] = row;
    if (row != kNone) routing.token_of_row[row] = slot / routing.top_k;
  });
}
