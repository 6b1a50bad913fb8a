// A weigher warp turns each step's scores into weights, in place, for 8 rows of queries. Four lanes share a row.
#pragma once

#include "paged_pipeline.cuh"

namespace kernel_routes::weigher {

constexpr int kWarps = kRowTiles;
constexpr u32 kOnes = FP16 ? 0x3c003c00 : 0x3f803f80;

struct Running {
  float maximum = kNoMaximum;
  float weight_sum = 0;
};

__device__ __forceinline__ void weigh(StepRow& row, Running& running) {
  const int quarter = lane_id() % 4;
  Floats<4> scores[kTiles];
  float maximum = running.maximum;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    scores[tile] = reinterpret_cast<const Floats<4>*>(row.scores)[4 * tile + quarter];
    const float* four = scores[tile].value;
    maximum = fmaxf(maximum, fmaxf(fmaxf(four[0], four[1]), fmaxf(four[2], four[3])));
  }
  maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 1));
  maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 2));
  const float rescale = ptx::power_of_two(running.maximum - maximum);
  __syncwarp();  // The weights overwrite other lanes' scores.

  // The weights are summed as they were rounded, by a product with ones.
  float weight_sums[4] = {running.weight_sum * rescale};
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    Words weights{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float first = ptx::power_of_two(scores[tile].value[half] - maximum);
      const float second = ptx::power_of_two(scores[tile].value[2 + half] - maximum);
      weights[2 * half] = Element::round_pair(first, second);
      row.weight_pairs[8 * tile + 4 * half + quarter] = weights[2 * half];
    }
    ptx::mma_16x8x16<FP16>(weight_sums, weights, kOnes, kOnes);
  }
  running = {maximum, weight_sums[0]};
  if (quarter == 0) {
    row.maximum = maximum;
    row.weight_sum = running.weight_sum;
    row.rescale = rescale;
  }
}

__device__ __forceinline__ void run(const Arguments& arguments, const WorkItem& first_item, int warp) {
  Ring ring;
  for_each_item(arguments, first_item, [&](const WorkItem& item) {
    int position = first_step_start(item);
#pragma unroll 1
    while (position < item.keys.end) {
      const int end = min(span_end(position, arguments.window), item.keys.end);
      Running running;
#pragma unroll 1
      for (; position < end; position += kStepTokens, ring.advance()) {
        Stage& stage = ring.stage();
        stage.scored.wait(ring.parity);
        weigh(stage.rows[8 * warp + lane_id() / 4], running);
        stage.weighted.arrive();
      }
    }
  });
}

}  // namespace kernel_routes::weigher
