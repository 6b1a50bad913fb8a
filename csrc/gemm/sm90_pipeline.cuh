// The main loop of the sm_90 prefill kernels. The packed weight is wgmma's register operand, and so is decoded where it
// is multiplied. kernels/gemm/sm90_pipeline.py sizes the ring.
//
// Each of a block's eight consumer warps takes 16 rows of the weight and all of a tile's tokens. A stage is 64 columns.
// The ring runs on from one output tile into the next, whose loads therefore overlap this one's epilogue.
// With SPLIT_BARRIERS, a stage's weights and its activations are filled and freed apart, which lets loads start sooner.
#pragma once

#include "packed.cuh"
#include "sm90_outputs.cuh"
#include "sm90_ring.cuh"

namespace kernel_routes {

constexpr int kGroups = 2, kRowTiles = kGroups * kGroupWarps, kConsumers = kRowTiles * kLanes;
constexpr int kHalfTiles = kRowTiles / 2;
using Position = RingPosition<STAGES>;

struct alignas(alignof(Box)) Stage {
  char x[TOKENS * kLineBytes];
  Words tiles[kRowTiles][kPackedPlanes][kLanes];
  Words patches[kRowTiles][kLanes];  // Of the lanes that have one, in order.
};

constexpr int kWeights = 0, kActivations = SPLIT_BARRIERS;

struct Signals {
  ptx::Barrier full[2], empty[2];  // By kWeights and kActivations.
  u32 patched_lanes[kRowTiles];
};

// A kernel's shared memory begins with this.
struct Ring {
  Stage stages[STAGES];
  Signals signals[STAGES];

  __device__ void init(int x_writers) {
    if (threadIdx.x >= STAGES) return;
    Signals& own = signals[threadIdx.x];
    own.full[kWeights].init(1 + kRowTiles + (SPLIT_BARRIERS ? 0 : x_writers));
    own.empty[kWeights].init(kConsumers);
    if constexpr (SPLIT_BARRIERS) {
      own.full[kActivations].init(x_writers);
      own.empty[kActivations].init(kConsumers);
    }
  }

  // Waits until that part of a stage is empty, and returns the barrier that says when it is full.
  __device__ ptx::Barrier& claim(const Position& position, int part) {
    signals[position.stage].empty[part].wait(position.parity ^ 1);
    return signals[position.stage].full[part];
  }
};

__device__ inline Ring& ring() { return *reinterpret_cast<Ring*>(ptx::shared_memory()); }

// Which of the block's row tiles a warp takes where the first half are gates. Each gate's up is in the same warpgroup.
__device__ inline int gated_row_tile(int warp) { return warp / 4 * 2 + warp % 2 + warp / 2 % 2 * kHalfTiles; }

// One thread runs this. Consumers read one stage past the last, which `finish` provides.
class TileProducer {
 public:
  // Each half of the stage is a box of `map`, from these row tiles.
  __device__ void fill(const ptx::TensorMap& map, int first_half, int second_half, int column_tile) {
    auto& tiles = ring().stages[position_.stage].tiles;
    const int word = column_tile * sizeof(tiles[0]) / sizeof(u64);
    ptx::Barrier& full = ring().claim(position_, kWeights);
    full.arrive_and_expect(sizeof(tiles));
    ptx::load_box(tiles[0], map, word, first_half, full);
    ptx::load_box(tiles[kHalfTiles], map, word, second_half, full);
    position_.advance();
  }

  __device__ void finish() { ring().claim(position_, kWeights).arrive(); }

 private:
  Position position_;
};

// One warp runs this. Its lane i serves the block's row tile i % kRowTiles.
class PatchProducer {
 public:
  __device__ explicit PatchProducer(const StoredMatrix& weight) : weight_(weight), patches_(patches_of(weight)) {}

  // Calls before_stage(column tile) for each. The lanes hold the index entries of several stages, and the next ones are
  // on their way.
  template <class BeforeStage>
  __device__ __forceinline__ void stream(int weight_row_tile, Range tiles, BeforeStage before_stage) {
    constexpr int kTurns = kLanes / kRowTiles;
    const int turn = lane_id() / kRowTiles;
    const PatchIndex* index = weight_.index() + weight_.tile_at(weight_row_tile, turn);
    const auto load = [&](int first) { return first + turn < tiles.end ? index[first] : PatchIndex{}; };
    PatchIndex next = load(tiles.begin), after_next = load(tiles.begin + kTurns);
#pragma unroll 1
    for (int first = tiles.begin; first < tiles.end; first += kTurns) {
      PatchIndex entry = next;
      next = after_next;
      after_next = load(first + 2 * kTurns);
      if (u64(entry.first) + __popc(entry.lanes) > patches_.capacity) entry.lanes = 0;  // See packed.cuh.
#pragma unroll 1
      for (int i = 0; i < min(kTurns, tiles.end - first); ++i) {
        before_stage(first + i);
        fill(entry, i == turn);
      }
    }
  }

  __device__ void finish() { fill({}, lane_id() < kRowTiles); }

 private:
  __device__ __forceinline__ void fill(PatchIndex entry, bool has_turn) {
    const int row_tile = lane_id() % kRowTiles, bytes = __popc(entry.lanes) * sizeof(Words);
    ptx::Barrier& full = ring().claim(position_, kWeights);
    if (has_turn) {
      ring().signals[position_.stage].patched_lanes[row_tile] = entry.lanes;
      full.arrive_and_expect(bytes);
      if (bytes) ptx::load_bytes(ring().stages[position_.stage].patches[row_tile], patches_.data + entry.first, bytes, full);
    }
    __syncwarp();
    position_.advance();
  }

  const StoredMatrix& weight_;
  Patches patches_;
  Position position_;
};

// A consumer warp. Between calls it holds the next stage's tile, with the first steps decoded.
// With kCopiedByThreads, the activations come by ordinary copies.
template <class Element, bool kCopiedByThreads = false>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(int row_tile, u32 base)
      : base_(base),
        row_tile_(row_tile),
        own_tile_(ptx::shared_address(&ring().stages[0].tiles[row_tile][0][lane_id()])),
        first_signals_(ptx::shared_address(ring().signals)),
        first_x_(ptx::describe_operand(ring().stages[0].x, sizeof(Box))),
        signals_(first_signals_) {
    own_tile_ = __shfl_sync(kAllLanes, own_tile_, lane_id());  // Otherwise the compiler works it out again at every stage.
    read_tile();
    decode_high_bytes();
    interleave({0, 2});
  }

  // Sums the next `stages`, at least one, in ascending steps. While a warpgroup decodes, only the other's wgmmas keep
  // the tensor cores busy, and a narrow tile's are short. So instructions are few, and wgmmas lie between a load and its use.
  template <int kSums>
  __device__ __forceinline__ void sum(float (&sums)[kSums], int stages) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0;
    ptx::pin(sums);
    u32 held = 0;  // The signals of the stage whose activations the wgmmas in flight read.
#pragma unroll 1
    do {
      const u32 current = signals_, x = u32(first_x_) + offset_ / sizeof(Words);
      const auto start = [&](Range steps) {
        ptx::wgmma_fence();
#pragma unroll
        for (int step = steps.begin; step < steps.end; ++step)
          ptx::wgmma_from_registers<Element::kIsFp16>(sums, operands_[step], first_x_ >> 32 << 32 | x + 2 * step);
        ptx::wgmma_commit();
      };
      if constexpr (SPLIT_BARRIERS) ptx::wait_at(full(current, kActivations), parity_);
      if constexpr (kCopiedByThreads) ptx::publish_to_copy_engine();
      advance();
      start({0, 2});
      ptx::wgmma_wait<1>();
      if (held) ptx::arrive_at(empty(held, kActivations));
      interleave({2, 4});
      read_tile();
      start({2, 4});
      // Those wgmmas needed all of the old tile, so no read of it is still on its way.
      if constexpr (SPLIT_BARRIERS) ptx::arrive_at(empty(current, kWeights));
      decode_high_bytes();
      ptx::wgmma_wait<1>();
      interleave({0, 2});
      held = current;
    } while (--stages);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    ptx::arrive_at(empty(held, kActivations));
  }

 private:
  __device__ static u32 full(u32 signals, int part) { return signals + part * sizeof(ptx::Barrier); }
  __device__ static u32 empty(u32 signals, int part) { return full(signals, part) + sizeof(Signals::full); }

  __device__ __forceinline__ void advance() {
    offset_ += sizeof(Stage);
    signals_ += sizeof(Signals);
    if (offset_ != sizeof(Ring::stages)) return;
    offset_ = 0;
    signals_ = first_signals_;
    parity_ ^= 1;
  }

  __device__ __forceinline__ void read_tile() {
    constexpr int kPlaneBytes = kLanes * sizeof(Words);
    ptx::wait_at(full(signals_, kWeights), parity_);
    patched_lanes_ = ptx::load_word_at(signals_ + sizeof(Signals::full) + sizeof(Signals::empty) + row_tile_ * sizeof(u32));
    tile_.codes = ptx::load_words_at(offset_ + own_tile_ + 2 * kPlaneBytes);
    tile_.low_bytes[0] = ptx::load_words_at(offset_ + own_tile_);
    tile_.low_bytes[1] = ptx::load_words_at(offset_ + own_tile_ + kPlaneBytes);
  }

  // Most tiles have no patch.
  __device__ __forceinline__ void decode_high_bytes() {
    if (__any_sync(kAllLanes, patched_lanes_)) {
      const u32 own_bit = 1u << lane_id(), index = __popc(patched_lanes_ & (own_bit - 1));
      const u32 first_patch = ptx::shared_address(ring().stages[0].patches[row_tile_]) + offset_;
      tile_.patch = ptx::load_words_at(first_patch + index * sizeof(Words), patched_lanes_ & own_bit);
      decode_high_bytes<true>();
    } else {
      decode_high_bytes<false>();
    }
  }

  template <bool kPatched>
  __device__ __forceinline__ void decode_high_bytes() {
    ptx::pin(tile_.codes);
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) high_bytes_[step][half] = tile_.template high_bytes<kPatched>(step, half, base_);
    }
  }

  __device__ __forceinline__ void interleave(Range steps) {
#pragma unroll
    for (int step = steps.begin; step < steps.end; ++step) {
      operands_[step] = tile_.template interleave<Element>(step, high_bytes_[step]);
      ptx::pin(operands_[step]);
    }
  }

  u32 base_;
  int row_tile_;
  u32 own_tile_;  // In the first stage.
  u32 first_signals_;
  u64 first_x_;
  // The stage whose tile this warp holds.
  u32 signals_, offset_ = 0, parity_ = 0;
  PackedTile tile_;
  u32 patched_lanes_;
  u32 high_bytes_[kTileSteps][2];
  Words operands_[kTileSteps];
};

}  // namespace kernel_routes
