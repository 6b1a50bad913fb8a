// Merges the partial sums of the units that several blocks shared. A warp takes a slice of one row's columns.
#include "schedule.cuh"
#include "softmax.cuh"

using namespace kernel_routes;

struct Arguments {
  Schedule schedule;
  AttentionOutput output;
  const PartialRow* partials;
};

constexpr int kUnitRows = UNIT_ROWS;
constexpr int kWarps = THREADS / kLanes;
constexpr int kRun = 8;  // Partials that are handled with no branch between them.

// For each lane's partial, the maximum of all those before it.
__device__ float maximum_before(float maximum_so_far, float lane_maximum) {
  const float previous = __shfl_sync(kAllLanes, lane_maximum, max(lane_id() - 1, 0));
  float maximum = lane_id() == 0 ? maximum_so_far : previous;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    maximum = fmaxf(maximum, __shfl_sync(kAllLanes, maximum, max(lane_id() - distance, 0)));
  return maximum;
}

// The sums are serial, so all else is taken out of their way: a batch's loads go first, and each lane works out one
// partial's factors. Past the end, partials are empty.
template <int kLaneColumns>
__device__ __forceinline__ void merge_slice(const Arguments& arguments, const MergeItem& item, int row, int slice) {
  constexpr int kBatch = 64 / kLaneColumns;
  constexpr int kGroup = kBatch < kLanes ? kBatch : kLanes;
  const int column = (slice * kLanes + lane_id()) * kLaneColumns;
  float maximum = kNoMaximum;
  float weight_sum = 0;
  Floats<kLaneColumns> sums{};
#pragma unroll 1
  for (int first = item.partials.begin; first < item.partials.end; first += kBatch) {
    const int count = min(item.partials.end - first, kBatch);
    const PartialRow* rows = arguments.partials + i64(first) * kUnitRows + row;
    Floats<2> statistics[kBatch / kGroup];
#pragma unroll
    for (int group = 0; group < kBatch / kGroup; ++group) {
      const int i = group * kGroup + lane_id();
      statistics[group] = i < count ? *reinterpret_cast<const Floats<2>*>(&rows[i * kUnitRows].maximum) : Floats<2>{{kNoMaximum, 0}};
    }
    Floats<kLaneColumns> terms[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % kRun == 0 && i >= count) break;
      if (i < count) terms[i] = *reinterpret_cast<const Floats<kLaneColumns>*>(rows[i * kUnitRows].sums + column);
    }
#pragma unroll
    for (int group = 0; group < kBatch / kGroup; ++group) {
      if (group * kGroup >= count) break;
      const float lane_maximum = statistics[group].value[0];
      const Rescaling mine(maximum_before(maximum, lane_maximum), lane_maximum);
      maximum = __shfl_sync(kAllLanes, mine.maximum, kLanes - 1);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (i % kRun == 0 && group * kGroup + i >= count) break;
        Rescaling rescaling = mine;
        rescaling.first = __shfl_sync(kAllLanes, mine.first, i);
        rescaling.second = __shfl_sync(kAllLanes, mine.second, i);
        weight_sum = rescaling.add(weight_sum, __shfl_sync(kAllLanes, statistics[group].value[1], i));
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) sums.value[c] = rescaling.add(sums.value[c], terms[group * kGroup + i].value[c]);
      }
    }
  }
  const AttentionOutput& output = arguments.output;
  const float normalizer = output.normalizer(item.kv_head, item.first_row + row, maximum, weight_sum);
  u16* out = output.row_data(item.kv_head, item.first_row + row) + column;
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) out[c] = output.round<Choose<FP16, Fp16, Bf16>>(sums.value[c], normalizer);
}

template <int kLaneColumns>
__device__ __forceinline__ void merge_all(const Arguments& arguments, int merges) {
  constexpr int kSlices = HEAD_SIZE / (kLanes * kLaneColumns);
  const AttentionOutput& output = arguments.output;
  // A few tasks go to as many blocks, since the first blocks to start crowd onto the multiprocessors that are idle.
#pragma unroll 1
  for (u32 task = warp_id() * gridDim.x + blockIdx.x; task < merges * kUnitRows * kSlices; task += gridDim.x * kWarps) {
    const MergeItem item = arguments.schedule.merges[task / kSlices / kUnitRows];
    const int row = task / kSlices % kUnitRows;
    if (row >= item.rows || item.first_row + row >= output.tokens * output.group) continue;
    ptx::wait_for_previous_kernel();
    merge_slice<kLaneColumns>(arguments, item, row, task % kSlices);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) attention_merge(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const int merges = arguments.schedule.counters->merges;  // The schedule is older than the previous kernel.
  // A few units can have many partials each, and narrow slices load more of them at once.
  if (merges * kUnitRows * (HEAD_SIZE / kLanes) <= gridDim.x * kWarps / 2)
    merge_all<1>(arguments, merges);
  else
    merge_all<HEAD_SIZE == 64 ? 2 : 4>(arguments, merges);
  // Even with nothing to merge, this kernel must not end before the previous one.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}
