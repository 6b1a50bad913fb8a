// GEMMs on sm_90 whose weight is wgmma's register operand, and so is decoded where it is multiplied.
//
// They run on a ring in shared memory, with these members:
//   stages[]            each with a box of activations `x`, and for each warp its `tiles` and `patches`
//   patched_lanes[][]   for each stage and warp, the lanes that have a patch
//   full[], empty[]     the barriers of a stage's weights, and perhaps of its activations too
#pragma once

#include "boxes.cuh"
#include "packed.cuh"
#include "sm90_outputs.cuh"
#include "sm90_ring.cuh"

namespace kernel_routes {

// One warp runs this. Its lane i serves the block's row tile i % kRowTiles, and passes its place in the weight.
// The lanes hold the index entries of several stages, and the next ones are on their way.
template <int kRowTiles, class Shared, class Ring>
__device__ __forceinline__ void stream_patches(Shared& shared, Ring& ring, const StoredMatrix& weight, const Patches& patches,
                                               int weight_row_tile, Range tiles) {
  constexpr int kTurns = kLanes / kRowTiles, kRounds = 4;
  const int row_tile = lane_id() % kRowTiles, turn = lane_id() / kRowTiles;
  const PatchIndex* index = weight.index() + weight.tile_at(weight_row_tile, turn);
  PatchIndex entries[kRounds], next[kRounds];
  const auto load_next = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) next[i] = first + i * kTurns + turn < tiles.end ? index[first + i * kTurns] : PatchIndex{};
  };
  load_next(tiles.begin);
#pragma unroll 1
  for (int first = tiles.begin; first < tiles.end; first += kRounds * kTurns) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      entries[i] = next[i];
      if (u64(next[i].first) + __popc(next[i].lanes) > patches.capacity) entries[i].lanes = 0;  // See packed.cuh.
    }
    load_next(first + kRounds * kTurns);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const PatchIndex entry = entries[round];
      const int bytes = __popc(entry.lanes) * sizeof(Words);
#pragma unroll 1
      for (int i = 0; i < min(kTurns, tiles.end - first - round * kTurns); ++i, ring.advance()) {
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        if (i == turn) {
          ptx::Barrier& full = shared.full[ring.stage];
          shared.patched_lanes[ring.stage][row_tile] = entry.lanes;
          full.arrive_and_expect(bytes);
          if (bytes) ptx::load_bytes(shared.stages[ring.stage].patches[row_tile], patches.data + entry.first, bytes, full);
        }
        __syncwarp();
      }
    }
  }
}

// How a warp takes its tile from a full stage.
template <class Element>
struct PackedTiles {
  using Tile = PackedTile;
  int warp;
  u32 base;

  template <class Shared>
  __device__ __forceinline__ Tile read(const Shared& shared, int index) const {
    const auto& stage = shared.stages[index];
    const auto& planes = stage.tiles[warp];
    const u32 lanes = shared.patched_lanes[index][warp], mine = 1u << lane_id();
    Tile tile{{planes[0][lane_id()], planes[1][lane_id()]}, planes[2][lane_id()], {}};
    if (lanes & mine) tile.patch = stage.patches[warp][__popc(lanes & (mine - 1))];
    return tile;
  }

  __device__ __forceinline__ Words decode(const Tile& tile, int step) const { return tile.template decode<Element>(step, base); }
};

// Multiplies by the narrowest wgmma that holds `tokens`. With a whole loop for each width, the assembler would give
// each its own operand registers, and run out.
template <class Element, int kTokens, int kSums>
__device__ __forceinline__ void start_wgmma(float (&sums)[kSums], Words& weights, u64 x, int tokens) {
  constexpr int kNarrower = kTokens - (kTokens > 64 ? 64 : 32);
  if constexpr (kNarrower > 0 && kNarrower >= kSums / 2)
    if (tokens <= kNarrower) return start_wgmma<Element, kNarrower>(sums, weights, x, tokens);
  ptx::wgmma_fence();
  ptx::wgmma_from_registers<Element::kIsFp16>(reinterpret_cast<float (&)[kTokens / 2]>(sums), weights, x);
  ptx::wgmma_commit();
}

// Sums the ring's next stages, one for each of `tiles`, in ascending steps. Beside `read` and `decode`, the reader has
//   release_tile(stage)        the warp has its weights in registers
//   await_activations(ring)    for those of the ring's present stage
//   release_activations(stage) the warp's wgmmas have read them
template <class Element, int kSums, class Shared, class Ring, class Reader>
__device__ __forceinline__ void sum_stages(float (&sums)[kSums], Shared& shared, Ring& ring, Range tiles, const Reader& reader,
                                           int tokens = 2 * kSums) {
  using Tile = typename Reader::Tile;
  using Operands = Words[kTileSteps];
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = 0;
  if (tiles.begin >= tiles.end) return;
  ptx::pin(sums);
  int held = -1;  // The stage that the wgmmas in flight read.
  const auto release = [&] {
    if (held >= 0) reader.release_activations(held);
  };
  const auto read = [&] {
    shared.full[ring.stage].wait(ring.parity);
    return reader.read(shared, ring.stage);
  };
  const auto decode = [&](Operands& operands, const Tile& tile, Range steps) {
#pragma unroll
    for (int step = steps.begin; step < steps.end; ++step) ptx::pin(operands[step] = reader.decode(tile, step));
  };
  const auto multiply = [&](Operands& current, Operands& next, bool has_next) {
    const int stage = ring.stage;
    const u64 x = ptx::describe_operand(shared.stages[stage].x, sizeof(Box));
    reader.await_activations(ring);
    ring.advance();
    const auto start_step = [&](int step) { start_wgmma<Element, 2 * kSums>(sums, current[step], x + 2 * step, tokens); };
    // A warp waits at each step for the one before it, so the next stage's work goes in between.
    start_step(0);
    const Tile tile = has_next ? read() : Tile{};
    ptx::wgmma_wait<1>();
    release();
    start_step(1);
    decode(next, tile, {0, 2});
    start_step(2);
    decode(next, tile, {2, 4});
    start_step(3);
    if (has_next) reader.release_tile(ring.stage);
    held = stage;
    return has_next;
  };
  Operands first, second;
  decode(first, read(), {0, kTileSteps});
  reader.release_tile(ring.stage);
#pragma unroll 1
  for (int left = tiles.end - tiles.begin; multiply(first, second, left > 1) && multiply(second, first, left > 2);) left -= 2;
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  release();
}

}  // namespace kernel_routes
