// out = x @ weight.T + bias on sm_90, from a packed weight, for any batch. kernels/gemm_packed.py sets the macros.
//
// The weight is wgmma's register operand, so it is decoded where it is multiplied: each of ROW_TILES warps
// takes 16 of its rows, and TOKENS tokens. Three more warps stream activations, tiles and patches through
// a ring.
// The SPLITS blocks of a cluster take a part of the columns each, and then have one output tile only.
// A segment is whole tiles. With the segments of core.cuh, the result has its bits.
#include "boxes.cuh"
#include "packed.cuh"
#include "ptx_hopper.cuh"
#include "ring.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kRowTiles = ROW_TILES;
constexpr int kSums = TOKENS / 2;
// Otherwise an even share of the registers will do, and leaves some for the next kernel's blocks.
constexpr bool kManySums = kSums * kRowTiles > 512 || SEGMENTS > 2;
using Tiles = TileOrder<TOKENS, kRowTiles * kTileRows, 1, 1>;
using Ring = RingPosition<STAGES>;

struct Arguments {
  ptx::TensorMap x, tiles;
  StoredMatrix weight;
  Product product;
  const u16* bias;
  void* out;
};

struct alignas(alignof(Box)) Stage {
  char x[TOKENS * kLineBytes];
  Words tiles[kRowTiles][kPackedPlanes][kLanes];
  Words patches[kRowTiles][kLanes];  // Of the lanes that have one, in order.
};

// The other blocks' sums, for the row tiles that this block finishes.
using Parts = float4[kRowTiles / SPLITS][SPLITS > 1 ? SPLITS - 1 : 1][kSums / 4][kLanes];

struct Shared {
  union {
    Stage stages[STAGES];
    Parts parts;
  };
  u32 patched_lanes[STAGES][kRowTiles];
  ptx::Barrier full[STAGES], empty[STAGES], parts_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

// The column tiles of `count` segments.
__device__ inline Range tiles_of(const Product& product, int first, int count) {
  return {product.segment(first).begin / kTileColumns, ceil_div(product.segment(first + count - 1).end, kTileColumns)};
}

// Calls fill(stage, full, first_token, first_row, column tile) as each stage falls empty.
template <class Fill>
__device__ void produce(const Product& product, Fill fill) {
  Ring ring;
  Tiles::for_each(product, [&](int token, int row, int split) {
    const Range tiles = tiles_of(product, split * SEGMENTS, SEGMENTS);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile, ring.advance()) {
      shared().empty[ring.stage].wait(ring.parity ^ 1);
      fill(shared().stages[ring.stage], shared().full[ring.stage], token, row, tile);
    }
  });
}

__device__ void produce_activations(const Arguments& arguments) {
  ptx::prefetch_map(arguments.x);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  produce(arguments.product, [&](Stage& stage, ptx::Barrier& full, int token, int, int tile) {
    full.arrive_and_expect(sizeof(stage.x));
    ptx::load_box(stage.x, arguments.x, tile * kTileColumns, token, full);
  });
}

// Weights do not wait for the previous kernel.
__device__ void produce_tiles(const Arguments& arguments) {
  produce(arguments.product, [&](Stage& stage, ptx::Barrier& full, int, int row, int tile) {
    full.arrive_and_expect(sizeof(stage.tiles));
    ptx::load_box(stage.tiles, arguments.tiles, tile * sizeof(stage.tiles[0]) / sizeof(u64), row / kTileRows, full);
  });
}

// The lanes hold the index entries of several stages, and the next ones are on their way.
__device__ void produce_patches(const Arguments& arguments) {
  constexpr int kTurns = kLanes / kRowTiles, kRounds = 4;
  const StoredMatrix& weight = arguments.weight;
  const Patches patches = patches_of(weight);
  const int row_tile = lane_id() % kRowTiles, turn = lane_id() / kRowTiles;
  Ring ring;
  Tiles::for_each(arguments.product, [&](int, int row, int split) {
    const Range tiles = tiles_of(arguments.product, split * SEGMENTS, SEGMENTS);
    const PatchIndex* index = weight.index() + weight.tile_at(row / kTileRows + row_tile, turn);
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
          shared().empty[ring.stage].wait(ring.parity ^ 1);
          if (i == turn) {
            ptx::Barrier& full = shared().full[ring.stage];
            shared().patched_lanes[ring.stage][row_tile] = entry.lanes;
            full.arrive_and_expect(bytes);
            if (bytes) ptx::load_bytes(shared().stages[ring.stage].patches[row_tile], patches.data + entry.first, bytes, full);
          }
          __syncwarp();
        }
      }
    }
  });
}

struct Operands {
  Words steps[kTileSteps];
};

__device__ __forceinline__ PackedTile read_stage(const Ring& ring, int warp) {
  shared().full[ring.stage].wait(ring.parity);
  const Stage& stage = shared().stages[ring.stage];
  const auto& planes = stage.tiles[warp];
  const u32 lanes = shared().patched_lanes[ring.stage][warp], mine = 1u << lane_id();
  PackedTile tile{{planes[0][lane_id()], planes[1][lane_id()]}, planes[2][lane_id()], {}};
  if (lanes & mine) tile.patch = stage.patches[warp][__popc(lanes & (mine - 1))];
  return tile;
}

__device__ __forceinline__ void decode(Operands& operands, const PackedTile& tile, u32 base, Range steps) {
#pragma unroll
  for (int step = steps.begin; step < steps.end; ++step) ptx::pin(operands.steps[step] = tile.decode<Element>(step, base));
}

__device__ __forceinline__ void sum_segment(float (&sums)[kSums], Range tiles, int warp, u32 base, Ring& ring) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = 0;
  if (tiles.begin >= tiles.end) return;
  ptx::pin(sums);
  int held = -1;  // The stage that the products in flight read.
  const auto release = [&] {
    if (held >= 0) shared().empty[held].arrive();  // Every lane, or racecheck cannot see its reads end.
  };
  const auto multiply = [&](Operands& current, Operands& next, bool has_next) {
    const int stage = ring.stage;
    const u64 x = ptx::describe_operand(shared().stages[stage].x, sizeof(Box));
    ring.advance();
    const auto start_step = [&](int step) {
      ptx::begin_products();
      ptx::wgmma_from_registers<FP16>(sums, current.steps[step], x + 2 * step);
      ptx::commit_products();
    };
    // A warp waits at each step for the one before it, so the next stage's work goes in between.
    start_step(0);
    const PackedTile tile = has_next ? read_stage(ring, warp) : PackedTile{};
    ptx::wait_for_products<1>();
    release();
    start_step(1);
    decode(next, tile, base, {0, 2});
    start_step(2);
    decode(next, tile, base, {2, 4});
    start_step(3);
    held = stage;
    return has_next;
  };
  Operands first, second;
  decode(first, read_stage(ring, warp), base, {0, kTileSteps});
#pragma unroll 1
  for (int left = tiles.end - tiles.begin; multiply(first, second, left > 1) && multiply(second, first, left > 2);) left -= 2;
  ptx::wait_for_products<0>();
  ptx::pin(sums);
  release();
}

// The top of the tree. Says whether this block finishes the warp's rows, and so now has their whole sums.
__device__ __forceinline__ bool join_splits(float (&sums)[kSums], int warp, int split) {
  // Distance 1 is the finisher's sibling in the tree, and 2 and 3 are the other pair.
  const int finisher = warp % SPLITS, distance = split ^ finisher;
  auto& parts = shared().parts[warp / SPLITS];
  ptx::sync_cluster();  // Every ring is now free.
  if (distance > 0) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) ptx::send_to_block(&parts[distance - 1][i / 4][lane_id()], sums + i, shared().parts_landed, finisher);
    return false;
  }
  shared().parts_landed.wait(0);
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    const auto add = [&](float4 part) { sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w; };
    add(parts[0][i / 4][lane_id()]);
    if constexpr (SPLITS == 4) {
      const float4 left = parts[1][i / 4][lane_id()], right = parts[2][i / 4][lane_id()];
      add({left.x + right.x, left.y + right.y, left.z + right.z, left.w + right.w});
    }
    if (i % 16 == 12) ptx::pin(sums);  // Or the loads all come first, and spill.
  }
  return true;
}

// A thread has rows lane / 4 and 8 more, for two tokens of every eight. Each store fills whole sectors.
__device__ void store(float (&sums)[kSums], const Arguments& arguments, int first_token, int first_row) {
  const int tokens = arguments.product.rows, rows = arguments.product.columns, row = first_row + lane_id() / 4;
  if (arguments.bias) {
    const float bias[2] = {Element::widen(arguments.bias[min(row, rows - 1)]), Element::widen(arguments.bias[min(row + 8, rows - 1)])};
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] += bias[i / 2 % 2];
  }
  if constexpr (OUT_FP32) {
    const int token = first_token + lane_id() % 4 * 2;
    float* out = static_cast<float*>(arguments.out) + i64(token) * rows + row;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
      if (token + down < tokens && row + across < rows) out[i64(down) * rows + across] = sums[i];
    }
  } else {
    // Transposed, a thread has one token. It then trades with its neighbour for four consecutive rows.
    const bool is_odd = lane_id() % 2;
    const int token = first_token + lane_id() / 4, four = first_row + is_odd * 8 + (lane_id() & 2) * 2;
    u16* out = static_cast<u16*>(arguments.out) + i64(token) * rows + four;
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const u32 upper = ptx::transpose(Element::round_pair(sums[i], sums[i + 1]));
      const u32 lower = ptx::transpose(Element::round_pair(sums[i + 2], sums[i + 3]));
      const u32 traded = __shfl_xor_sync(kAllLanes, is_odd ? upper : lower, 1);
      if (token + 2 * i < tokens && four < rows)
        *reinterpret_cast<uint2*>(out + i64(2 * i) * rows) = is_odd ? uint2{traded, lower} : uint2{upper, traded};
    }
  }
}

__device__ void consume(const Arguments& arguments, int warp) {
  const Product& product = arguments.product;
  const StoredHeader header = *arguments.weight.header;
  const bool has_weight = is_usable(arguments.weight, header);
  Ring ring;
  ptx::wait_for_previous_kernel();
  Tiles::for_each(product, [&](int token, int row, int split) {
    float sums[kSums];
    loop_tree<SEGMENTS>(sums, split * SEGMENTS, [&](float (&leaf)[kSums], int index) {
      sum_segment(leaf, tiles_of(product, index, 1), warp, header.base, ring);
    });
    if constexpr (SPLITS > 1)
      if (!join_splits(sums, warp, split)) return;
    if (!has_weight) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = __uint_as_float(0x7fffffff);
    }
    store(sums, arguments, token, row + warp * kTileRows);
  });
}

#if SPLITS > 1
#define GROUPING __cluster_dims__(SPLITS, 1, 1)
#else
#define GROUPING
#endif

extern "C" __global__ void __launch_bounds__((4 + kRowTiles) * kLanes, 1) GROUPING
    gemm_packed(const __grid_constant__ Arguments arguments) {
  if (threadIdx.x < STAGES) {
    shared().full[threadIdx.x].init(2 + kRowTiles);
    shared().empty[threadIdx.x].init(kRowTiles * kLanes);
  } else if (threadIdx.x == kLanes) {
    ptx::prefetch_map(arguments.tiles);
    if constexpr (SPLITS > 1) shared().parts_landed.init(1), shared().parts_landed.arrive_and_expect(sizeof(Parts));
  }
  __syncthreads();
  const int warp = warp_id();
  if (warp < 4) {
    if constexpr (kManySums) ptx::keep_registers<56>();
    if (threadIdx.x == 0) produce_activations(arguments);
    if (threadIdx.x == kLanes) produce_tiles(arguments);
    if (warp == 2) produce_patches(arguments);
    if constexpr (SPLITS > 1) __syncwarp(), ptx::sync_cluster();  // The one in join_splits.
  } else {
    if constexpr (kManySums) ptx::claim_registers<kRowTiles == 8 ? 224 : 152>();
    consume(arguments, warp - 4);
  }
}
