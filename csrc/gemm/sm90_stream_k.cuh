// How a persistent kernel's blocks share out tiles, and the first few of them by K as well (stream-K).
//
// No block ever waits for another, so they need not all be resident. The blocks that share a tile leave their sums
// in a workspace, and whichever comes last adds them up, always in the same order.
#pragma once

#include "sm90_outputs.cuh"

namespace kernel_routes {

// An output tile, or a part of its K.
struct Piece {
  u32 tile;
  Range stages;
};

// kernels/gemm/sm90_stream_k.py fills it in.
struct Shares {
  u32 tiles;
  u32 stages;  // Of one tile.
  // So many neighbouring tiles are cut alike, and a team of as many blocks walks them together, to share L2.
  u32 team;
  u32 cut_tiles;  // Counting a team's as one. They come first.
  u32 share;      // How many of their stages a block takes.

  // Calls visit(piece) for each of this block's.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    u32 stage = own_team() * share, whole_tile = cut_tiles * team + blockIdx.x;
    const u32 end = min(stage + share, cut_tiles * stages);
#pragma unroll 1
    while (stage < end || whole_tile < tiles) {
      Piece piece{whole_tile, {0, int(stages)}};
      if (stage < end) {
        const u32 cut_tile = stage / stages, start = cut_tile * stages;
        piece = {cut_tile * team + blockIdx.x % team, {int(stage - start), int(min(end - start, stages))}};
        stage = start + stages;
      } else {
        whole_tile += gridDim.x;
      }
      visit(piece);
    }
  }

  __device__ int own_team() const { return blockIdx.x / team; }
  __device__ bool is_cut(const Piece& piece) const { return piece.stages.end - piece.stages.begin < stages; }

  // The teams that share a cut tile.
  __device__ Range teams_of(u32 tile) const {
    const u32 start = tile / team * stages;
    return {int(start / share), ceil_div(start + stages, share)};
  }

  // Each piece has a place of its own in the workspace, since the next has a later tile or a later team.
  __device__ u32 place_of(u32 tile, u32 team_index) const { return tile + team_index * team; }
};

// Counts the pieces of a tile that are in the workspace. That is fresh memory with any contents, so a count is valid
// only under its tag, and the last piece removes the tag. Nothing needs zeroing, and no state outlives a launch.
class Arrivals {
 public:
  __device__ u64 peek() const { return *static_cast<const volatile u64*>(&state_); }

  // Whether all `others` had arrived by then, in which case this piece need not.
  __device__ bool close_if_complete(u64 seen, int others) {
    if (count_in(seen) != others) return false;
    ptx::fence_across_blocks();
    *static_cast<volatile u64*>(&state_) = 0;
    return true;
  }

  // The same, once this piece is in the workspace too. `seen` may be out of date.
  __device__ bool arrive(u64 seen, int others) {
    ptx::fence_across_blocks();
    u64 expected;
    do {
      expected = seen;
      seen = atomicCAS(&state_, expected, kTag + count_in(expected) + 1);
    } while (seen != expected);
    return close_if_complete(seen, others);
  }

 private:
  // As 16-bit or 32-bit floats, it holds NaNs that no instruction makes.
  static constexpr u64 kTag = 0xffb5'7fa3'9e37'7000, kMostPieces = 0x1000;

  __device__ static int count_in(u64 state) { return state - kTag < kMostPieces ? state - kTag : 0; }

  u64 state_;
};

// Each warpgroup joins its own half of a tile.
struct Workspace {
  Arrivals* arrivals;
  Words* pieces;

  // Says whether this warpgroup finishes the tile, and so now has the whole sums. `verdict` is in shared memory.
  template <int kGroups, int kSums>
  __device__ __forceinline__ bool join(float (&sums)[kSums], const Shares& shares, u32 tile, int group, u32& verdict) const {
    const Range teams = shares.teams_of(tile);
    const int thread = threadIdx.x % kGroupThreads, own = shares.own_team(), others = teams.end - teams.begin - 1;
    const auto piece_of = [&](int team) { return pieces + i64(shares.place_of(tile, team) * kGroups + group) * (kSums / 4 * kGroupThreads) + thread; };
    Arrivals& counter = arrivals[tile * kGroups + group];
    const u64 seen = thread == 0 ? counter.peek() : 0;
    const auto is_last = [&](bool arrives) {
      sync_group(group);
      if (thread == 0) verdict = arrives ? counter.arrive(seen, others) : counter.close_if_complete(seen, others);
      sync_group(group);
      // Only after a vote does the assembler trust the caller's loops not to diverge, and keep their state in uniform registers.
      return __any_sync(kAllLanes, verdict);
    };

    // A tile's first piece is the last that its block cuts, so it usually finds the others done.
    if (own != teams.begin || !is_last(false)) {
      save(sums, piece_of(own));
      if (!is_last(true)) return false;
    }
    // The first two pieces commute, so either can stay in its registers.
    const bool stays = own - teams.begin < 2;
    if (!stays) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = -0.0f;
      ptx::pin(sums);
    }
#pragma unroll 1
    for (int team = teams.begin; team < teams.end; ++team)
      if (!stays || team != own) add(sums, piece_of(team));
    return true;
  }

 private:
  template <int kSums>
  __device__ __forceinline__ static void save(const float (&sums)[kSums], Words* piece) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) *reinterpret_cast<float4*>(piece + i / 4 * kGroupThreads) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }

  template <int kSums>
  __device__ __forceinline__ static void add(float (&sums)[kSums], const Words* piece) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const Words four = ptx::load_from_l2(piece + i / 4 * kGroupThreads);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += __uint_as_float(four[j]);
    }
  }
};

}  // namespace kernel_routes
