// out = x @ weight.T + bias on sm_90, from a packed weight, for any batch. kernels/gemm/sm90_packed_gemm.py sets the macros.
//
// The weight is wgmma's register operand, so it is decoded where it is multiplied: each of ROW_TILES warps
// takes 16 of its rows, and TOKENS tokens. Three more warps stream activations, tiles and patches through
// a ring.
// The SPLITS blocks of a cluster take a part of the columns each, and then have one output tile only.
// A segment is whole tiles. With the segments of core.cuh, the result has its bits.
// With ACTIVATES, the weight is gate rows and then up rows, a block takes as many of each, and `out` is
// activation(gate) * up, with the bits of act_and_mul.cu.
#include "activations.cuh"
#include "sm90_register_operand.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kRowTiles = ROW_TILES, kHalves = 1 + ACTIVATES, kOutputTiles = kRowTiles / kHalves;
constexpr int kSums = TOKENS / 2;
// Otherwise an even share of the registers will do, and leaves some for the next kernel's blocks.
constexpr bool kManySums = kRowTiles > 4 && (kSums * kRowTiles > 512 || SEGMENTS > 2 || (SEGMENTS > 1 && kSums > 32));
constexpr bool kTreeIsInMemory = (kSums > 32 || kSums * kRowTiles > 256) && SEGMENTS > 2;
using Tiles = TileOrder<TOKENS, kOutputTiles * kTileRows, 1, 1>;
using Ring = RingPosition<STAGES>;

struct Arguments {
  ptx::TensorMap x, tiles;
  StoredMatrix weight;
  Gemm gemm;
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
// Each warp's scratch follows: for the middle of the tree, and then for what it hands to its partner.
static_assert(SCRATCH_BYTES >= kLanes * kSums * (kTreeIsInMemory ? sizeof(float) : ACTIVATES));
static_assert(sizeof(Shared) + kRowTiles * SCRATCH_BYTES <= SHARED_BYTES && !(ACTIVATES && (SPLITS > 1 || OUT_FP32)));

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

template <class Values>
__device__ inline Values& in_scratch(int warp, int i) {
  return reinterpret_cast<Values*>(ptx::shared_memory() + sizeof(Shared) + warp * SCRATCH_BYTES)[i * kLanes + lane_id()];
}

struct InOwnScratch {
  __device__ Words& operator()(int i) { return in_scratch<Words>(threadIdx.x / kLanes - 4, i); }
};

// The block's `index`-th row tile, as a place in the weight.
__device__ inline int weight_row_tile(const Gemm& gemm, int first_output, int index) {
  return (first_output + index / kOutputTiles * gemm.columns) / kTileRows + index % kOutputTiles;
}

// The column tiles of `count` segments.
__device__ inline Range tiles_of(const Gemm& gemm, int first, int count) {
  return {gemm.segment(first).begin / kTileColumns, ceil_div(gemm.segment(first + count - 1).end, kTileColumns)};
}

// Calls fill(stage, full, first_token, first_row, column tile) as each stage falls empty.
template <class Fill>
__device__ void produce(const Gemm& gemm, Fill fill) {
  Ring ring;
  Tiles::for_each(gemm, [&](int token, int row, int split) {
    const Range tiles = tiles_of(gemm, split * SEGMENTS, SEGMENTS);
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
  produce(arguments.gemm, [&](Stage& stage, ptx::Barrier& full, int token, int, int tile) {
    full.arrive_and_expect(sizeof(stage.x));
    ptx::load_box(stage.x, arguments.x, tile * kTileColumns, token, full);
  });
}

// Weights do not wait for the previous kernel.
__device__ void produce_tiles(const Arguments& arguments) {
  produce(arguments.gemm, [&](Stage& stage, ptx::Barrier& full, int, int row, int tile) {
    full.arrive_and_expect(sizeof(stage.tiles));
#pragma unroll
    for (int first = 0; first < kRowTiles; first += kOutputTiles)
      ptx::load_box(stage.tiles[first], arguments.tiles, tile * sizeof(stage.tiles[0]) / sizeof(u64), weight_row_tile(arguments.gemm, row, first), full);
  });
}

__device__ void produce_patches(const Arguments& arguments) {
  const Patches patches = patches_of(arguments.weight);
  Ring ring;
  Tiles::for_each(arguments.gemm, [&](int, int row, int split) {
    const Range tiles = tiles_of(arguments.gemm, split * SEGMENTS, SEGMENTS);
    stream_patches<kRowTiles>(shared(), ring, arguments.weight, patches, weight_row_tile(arguments.gemm, row, lane_id() % kRowTiles), tiles);
  });
}

// One pair of barriers serves a whole stage.
struct Reader : PackedTiles<Element> {
  __device__ void release_tile(int) const {}
  __device__ void await_activations(const Ring&) const {}
  // Every lane arrives, or racecheck cannot see its reads end.
  __device__ void release_activations(int stage) const { shared().empty[stage].arrive(); }
};

// The top of the tree. Says whether this block finishes the warp's rows, and so now has their whole sums.
__device__ __forceinline__ bool reduce_splits(float (&sums)[kSums], int warp, int split) {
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
    if (i % 16 == 12) ptx::pin(sums);  // Without this, the loads all come first, and spill.
  }
  return true;
}

// Rounds and stores sums_of(i), for the eight tokens from first_token + kStep * i on. Each store fills whole sectors.
template <int kStep, class SumsOf>
__device__ __forceinline__ void store(const Arguments& arguments, int first_token, int first_row, SumsOf sums_of) {
  const int tokens = arguments.gemm.rows, rows = arguments.gemm.columns;
  const int token = first_token + lane_id() / 4, four = first_row + first_of_four_rows();
  u16* out = static_cast<u16*>(arguments.out) + i64(token) * rows + four;
#pragma unroll
  for (int i = 0; i < TOKENS / kStep; ++i) {
    const uint2 values = round_four_rows<Element>(sums_of(i));
    if (token + kStep * i < tokens && four < rows) *reinterpret_cast<uint2*>(out + i64(kStep * i) * rows) = values;
  }
}

// Of every 16 tokens, the gate's warp finishes the first 8, and its partner the rest.
__device__ __forceinline__ void store_activated(const float (&sums)[kSums], const Arguments& arguments, int first_token, int first_row, int warp) {
  const bool is_up = warp >= kOutputTiles;
  const int pair = warp % kOutputTiles, partner = is_up ? pair : pair + kOutputTiles;
  const auto rounded = [&](int first) {
    return uint2{Element::round_pair(sums[first], sums[first + 1]), Element::round_pair(sums[first + 2], sums[first + 3])};
  };
  uint2 own[TOKENS / 16];
  __syncwarp();  // Another lane's part of the tree lay there.
#pragma unroll
  for (int i = 0; i < TOKENS / 16; ++i) {
    const uint2 early = rounded(8 * i), late = rounded(8 * i + 4);
    own[i] = is_up ? late : early;
    in_scratch<uint2>(warp, i) = is_up ? early : late;
  }
  ptx::sync_warp_pair(1 + pair);
  float products[4];
  store<16>(arguments, first_token + 8 * is_up, first_row, [&](int i) {
    const uint2 got = in_scratch<uint2>(partner, i), gate = is_up ? got : own[i], up = is_up ? own[i] : got;
    const auto value = [](uint2 four, int j) { return Element::widen((j < 2 ? four.x : four.y) >> j % 2 * 16); };
#pragma unroll
    for (int j = 0; j < 4; ++j) products[j] = activate<Element, GELU_TANH>(value(gate, j)) * value(up, j);
    return products;
  });
  ptx::sync_warp_pair(1 + pair);
}

template <class Place>
using Level = Choose<kTreeIsInMemory, SavedInMemory<kSums, Place>, SavedInRegisters<kSums>>;

__device__ void consume(const Arguments& arguments, int warp) {
  const Gemm& gemm = arguments.gemm;
  const StoredHeader header = *arguments.weight.header;
  const bool has_weight = is_usable(arguments.weight, header);
  Ring ring;
  ptx::wait_for_previous_kernel();
  Tiles::for_each(gemm, [&](int token, int row, int split) {
    float sums[kSums];
    loop_tree<SEGMENTS, Level<InOwnScratch>, Level<OnTheStack<kSums>>>(sums, split * SEGMENTS, [&](float (&leaf)[kSums], int index) {
      sum_stages<Element>(leaf, shared(), ring, tiles_of(gemm, index, 1), Reader{{warp, header.base}});
    });
    if constexpr (SPLITS > 1)
      if (!reduce_splits(sums, warp, split)) return;
    if (!has_weight) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = __uint_as_float(0x7fffffff);
    }
    if (arguments.bias) add_bias<Element>(sums, arguments.bias, kHalves * gemm.columns, weight_row_tile(gemm, row, warp) * kTileRows);
    const int first_row = row + warp % kOutputTiles * kTileRows;
    if constexpr (ACTIVATES)
      store_activated(sums, arguments, token, first_row, warp);
    else if constexpr (OUT_FP32)
      store_fp32(sums, arguments.out, gemm.rows, gemm.columns, token, first_row);
    else
      store<8>(arguments, token, first_row, [&](int i) { return sums + 4 * i; });
  });
}

#if SPLITS > 1
#define GROUPING __cluster_dims__(SPLITS, 1, 1)
#else
#define GROUPING
#endif

extern "C" __global__ void __launch_bounds__((4 + kRowTiles) * kLanes, 1) GROUPING
    sm90_packed_gemm(const __grid_constant__ Arguments arguments) {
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
    if constexpr (kManySums) ptx::decrease_registers<56>();
    if (threadIdx.x == 0) produce_activations(arguments);
    if (threadIdx.x == kLanes) produce_tiles(arguments);
    if (warp == 2) produce_patches(arguments);
    if constexpr (SPLITS > 1) __syncwarp(), ptx::sync_cluster();  // The one in reduce_splits.
  } else {
    if constexpr (kManySums) ptx::increase_registers<kRowTiles == 8 ? 224 : 152>();
    consume(arguments, warp - 4);
  }
}
