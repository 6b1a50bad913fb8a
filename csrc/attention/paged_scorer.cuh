// A scorer warp holds some rows of queries in registers, and multiplies them by one tile of a step's keys.
// A team of them scores a whole step, and teams take turns.
#pragma once

#include "paged_pipeline.cuh"

namespace kernel_routes::scorer {

constexpr int kWarpRowTiles = SCORER_ROW_TILES;
constexpr int kTeamWarps = kTiles * kRowTiles / kWarpRowTiles;
constexpr int kTeams = SCORER_TEAMS;
constexpr int kWarps = kTeams * kTeamWarps;
static_assert(kStages % kTeams == 0, "A warp must see every phase of a barrier that it waits for.");

// The mma's narrow operands. Rows past the item's are zeros.
struct Queries {
  u32 pairs[kWarpRowTiles][kHeadSize / 8];
};

// Scaled to base 2, and minus infinity where the query does not see the key.
struct Scores {
  float of_rows[kWarpRowTiles][4];
};

__device__ __forceinline__ Queries load_queries(const Arguments& arguments, const WorkItem& item, int first_row) {
  const AttentionOutput& output = arguments.output;
  Queries queries{};
#pragma unroll
  for (int r = 0; r < kWarpRowTiles; ++r) {
    const int row = first_row + 8 * r + lane_id() / 4;
    if (row >= item.rows) continue;
    const u16* source = arguments.queries + output.token(item.first_row + row) * arguments.query_token_stride;
    source += output.query_head(item.kv_head, item.first_row + row) * arguments.query_head_stride;
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) queries.pairs[r][i] = reinterpret_cast<const u32*>(source)[4 * i + lane_id() % 4];
  }
  return queries;
}

__device__ __forceinline__ Scores multiply(const Reader& reader, const Queries& queries) {
  const Reader::Columns<false> keys(reader);
  Scores scores{};
#pragma unroll
  for (int column = 0; column < kHeadSize; column += 32) {
    const Fragments fragments = keys.load(column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = column / 8 + 2 * half;
#pragma unroll
      for (int r = 0; r < kWarpRowTiles; ++r)
        ptx::mma_16x8x16<FP16>(scores.of_rows[r], fragments.half[half], queries.pairs[r][pair], queries.pairs[r][pair + 1]);
    }
  }
  return scores;
}

__device__ __forceinline__ void scale(const Arguments& arguments, Scores& scores) {
  float factor = arguments.scale * kLog2E;
  if (arguments.softcap > 0) {
    const float inner_factor = arguments.scale * ptx::reciprocal(arguments.softcap);
    factor = arguments.softcap * kLog2E;
#pragma unroll
    for (int i = 0; i < 4 * kWarpRowTiles; ++i) scores.of_rows[i / 4][i % 4] = precise_tanh(scores.of_rows[i / 4][i % 4] * inner_factor);
  }
#pragma unroll
  for (int i = 0; i < 4 * kWarpRowTiles; ++i) scores.of_rows[i / 4][i % 4] *= factor;
}

// A key is seen by a run of rows that starts with its own token's.
__device__ __forceinline__ void mask(const Arguments& arguments, const WorkItem& item, int first_row, int first_key, Scores& scores) {
  const auto rows_past = [&](int row, int key) -> u32 {
    return item.first_row + first_row + row - (first_key + key - item.position_offset) * arguments.output.group;
  };
  const u32 window_rows = arguments.window_rows;
  if (rows_past(0, kTileTokens - 1) < window_rows && rows_past(8 * kWarpRowTiles - 1, 0) < window_rows) return;
#pragma unroll
  for (int r = 0; r < kWarpRowTiles; ++r) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (rows_past(lane_row(r, i % 2), lane_line(i / 2)) >= window_rows) scores.of_rows[r][i] = __uint_as_float(0xff800000);
  }
}

__device__ __forceinline__ void run(const Arguments& arguments, const WorkItem& first_item, int warp) {
  const int team = warp / kTeamWarps;
  const int tile = warp % kTiles;
  const int first_row = warp % kTeamWarps / kTiles * kWarpRowTiles * 8;
  Ring ring;
  ptx::wait_for_previous_kernel();
  for_each_item(arguments, first_item, [&](const WorkItem& item) {
    const Queries queries = load_queries(arguments, item, first_row);
#pragma unroll 1
    for (int position = first_step_start(item); position < item.keys.end; position += kStepTokens, ring.advance()) {
      if (kTeams > 1 && ring.index % kTeams != team) continue;
      Stage& stage = ring.stage();
      stage.loaded.wait(ring.parity);
      Scores scores = multiply(stage.reader(tile), queries);
      stage.released.arrive();
      scale(arguments, scores);
      mask(arguments, item, first_row, position + tile * kTileTokens, scores);
      stage.consumed.wait(ring.parity ^ 1);
#pragma unroll
      for (int r = 0; r < kWarpRowTiles; ++r) {
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          float* pair = stage.rows[first_row + lane_row(r, which)].scores + tile * kTileTokens + 2 * lane_line(0);
          *reinterpret_cast<Floats<2>*>(pair) = {{scores.of_rows[r][which], scores.of_rows[r][2 + which]}};
        }
      }
      stage.scored.arrive();
    }
  });
}

}  // namespace kernel_routes::scorer
