// One of the experts' two GEMMs on sm_90, for runs of up to TOKENS rows. A block takes many in turn.
//
// Each half has four warps, and a run takes the narrowest wgmma that holds it. Four more warps fill the
// ring: two bring activations, one streams tiles and one patches.
// With GATHERS, x has a row for each token, which ordinary copies fetch. Otherwise a run's rows are together.
#include "expert_gemm.cuh"
#include "sm90_register_operand.cuh"

using namespace kernel_routes;

constexpr int kHalfTiles = 4, kRowTiles = 2 * kHalfTiles, kHalfRows = kHalfTiles * kTileRows;
constexpr int kSums = TOKENS / 2;
constexpr bool kManySums = TOKENS > 128;
constexpr int kProducers = 4, kGatherers = 2 * kLanes;
constexpr int kBoxRows = 64;
constexpr int kRoundTokens = 32;  // The halves trade sums for so many at a time.
// Blocks that run together come from a band of runs, to share L2. A prime deals each block runs of every length.
constexpr int kBand = 7;
using Ring = RingPosition<STAGES>;

struct Arguments {
  ptx::TensorMap tiles, x;
  ExpertGemm gemm;
};

struct alignas(alignof(Box)) Stage {
  char x[TOKENS * kLineBytes];
#if PACKED
  Words tiles[kRowTiles][kPackedPlanes][kLanes];
  Words patches[kRowTiles][kLanes];
#else
  char tiles[kRowTiles][kTileRows * kLineBytes];
#endif
};

struct Shared {
  Stage stages[STAGES];
  float4 traded[kGated ? 2 : 1][kGated ? kRowTiles : 1][kRoundTokens / 16][kGated ? kLanes : 1];
  u32 patched_lanes[STAGES][kRowTiles];
  ptx::Barrier full[STAGES], empty[STAGES], x_full[STAGES], x_empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
__device__ inline Range tiles_of(const ExpertGemm& gemm) { return {0, ceil_div(gemm.x.columns, kTileColumns)}; }

// Calls visit(run, block of the run) for this block's share of the work.
template <class Visit>
__device__ __forceinline__ void for_each_block(const ExpertGemm& gemm, Visit visit) {
  const u32 runs = read_fresh(gemm.routing.run_count), blocks = gemm.blocks_of_a_run<kHalfRows>();
#pragma unroll 1
  for (u32 i = blockIdx.x; i < runs * blocks; i += gridDim.x) {
    const u32 first = i / (kBand * blocks) * kBand, in_band = i - first * blocks, height = min(kBand, runs - first);
    visit(gemm.routing.sorted_run(first + in_band % height), in_band / height);
  }
}

__device__ inline int first_weight_row(const ExpertGemm& gemm, const Run& run, int block, int half) {
  return gemm.weight_row(run.expert, half, gemm.first_output<kHalfRows>(block, half));
}

// Lines past the run's end keep what they held, which reaches only outputs that nobody stores.
__device__ void gather_activations(const ExpertGemm& gemm) {
  constexpr int kPassRows = kGatherers / kLineChunks, kPasses = TOKENS / kPassRows;
  const int line = threadIdx.x / kLineChunks, chunk = threadIdx.x % kLineChunks;
  const u32 row_chunks = gemm.x.stride / kChunkValues;
  Ring ring;
  for_each_block(gemm, [&](const Run& run, int) {
    u32 starts[kPasses];  // In chunks.
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      starts[pass] = gemm.routing.token_of_row[run.first_row + min(pass * kPassRows + line, run.rows - 1)] * row_chunks;
#pragma unroll 1
    for (int column = chunk * kChunkValues; column < tiles_of(gemm).end * kTileColumns; column += kTileColumns, ring.advance()) {
      const Words* source = reinterpret_cast<const Words*>(gemm.x.data + column);
      char* target = shared().stages[ring.stage].x + swizzled(line, chunk);
      shared().x_empty[ring.stage].wait(ring.parity ^ 1);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kPassRows % 32 == 0 && pass * kPassRows >= run.rows) break;
        ptx::pin(starts[pass]);  // Without this, each becomes an address outside this loop, and they spill.
        ptx::copy_async(target + pass * kPassRows * kLineBytes, source + starts[pass], column < gemm.x.columns);
      }
      shared().x_full[ring.stage].arrive_after_copies();
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// What follows a run's rows is loaded too, up to a whole box.
__device__ void load_activations(const Arguments& arguments) {
  ptx::prefetch_map(arguments.x);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Ring ring;
  for_each_block(arguments.gemm, [&](const Run& run, int) {
    const int boxes = ceil_div(run.rows, kBoxRows);
#pragma unroll 1
    for (int tile = 0; tile < tiles_of(arguments.gemm).end; ++tile, ring.advance()) {
      ptx::Barrier& full = shared().x_full[ring.stage];
      shared().x_empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_and_expect(boxes * kBoxRows * kLineBytes);
#pragma unroll 1
      for (int row = 0; row < run.rows; row += kBoxRows)
        ptx::load_box(shared().stages[ring.stage].x + row * kLineBytes, arguments.x, tile * kTileColumns, run.first_row + row, full);
    }
  });
}

__device__ void produce_tiles(const Arguments& arguments) {
  constexpr int kAcross = PACKED ? sizeof(Stage::tiles[0]) / sizeof(u64) : kTileColumns, kRowsOfALine = PACKED ? kTileRows : 1;
  Ring ring;
  for_each_block(arguments.gemm, [&](const Run& run, int block) {
#pragma unroll 1
    for (int tile = 0; tile < tiles_of(arguments.gemm).end; ++tile, ring.advance()) {
      ptx::Barrier& full = shared().full[ring.stage];
      shared().empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_and_expect(sizeof(Stage::tiles));
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ptx::load_box(shared().stages[ring.stage].tiles[half * kHalfTiles], arguments.tiles, tile * kAcross,
                      first_weight_row(arguments.gemm, run, block, half) / kRowsOfALine, full);
    }
  });
}

#if PACKED
__device__ void produce_patches(const ExpertGemm& gemm) {
  const Patches patches = patches_of(gemm.stored);
  Ring ring;
  for_each_block(gemm, [&](const Run& run, int block) {
    const int first = first_weight_row(gemm, run, block, lane_id() / kHalfTiles % 2) / kTileRows;
    stream_patches<kRowTiles>(shared(), ring, gemm.stored, patches, first + lane_id() % kHalfTiles, tiles_of(gemm));
  });
}

struct WeightTiles : PackedTiles<Element> {
  bool has_weight;

  __device__ WeightTiles(const ExpertGemm& gemm, int warp)
      : PackedTiles{warp, gemm.stored.header->base}, has_weight(is_usable(gemm.stored, *gemm.stored.header)) {}
};
#else
// A step is loaded where a packed one is decoded: any earlier, its registers are still in use.
struct WeightTiles {
  using Tile = const char*;
  static constexpr bool has_weight = true;
  int warp;

  __device__ WeightTiles(const ExpertGemm&, int warp) : warp(warp) {}
  __device__ Tile read(const Shared& shared, int stage) const { return shared.stages[stage].tiles[warp]; }

  __device__ Words decode(Tile tile, int step) const {
    return tile ? ptx::load_matrices(tile + swizzled(lane_id() % kTileRows, 2 * step + lane_id() / kTileRows)) : Words{};
  }
};
#endif

// Weights come from memory and activations from L2, and a ring is too short for both to wait on each other.
struct Reader : WeightTiles {
  using WeightTiles::WeightTiles;

  // Without the fence, the bulk copy that refills the stage can overtake this thread's reads of it.
  __device__ void release_tile(int stage) const {
    ptx::publish_to_copy_engine();
    shared().empty[stage].arrive();
  }

  __device__ void release_activations(int stage) const { shared().x_empty[stage].arrive(); }

  __device__ void await_activations(const Ring& ring) const {
    shared().x_full[ring.stage].wait(ring.parity);
    if constexpr (GATHERS) ptx::publish_to_copy_engine();  // They came by ordinary copies.
  }
};

struct Consumer {
  const ExpertGemm& gemm;
  Reader reader;
  Ring ring;
  int turn = 0;  // Trades alternate between two buffers, so one barrier each will do.

  __device__ __forceinline__ void take(Run run, int block) {
    run.rows = __shfl_sync(kAllLanes, run.rows, 0);  // So the compiler knows that the warp branches as one.
    float sums[kSums];
    sum_stages<Element>(sums, shared(), ring, tiles_of(gemm), reader, run.rows);

    const int warp = reader.warp, half = warp / kHalfTiles;
    const int output = gemm.first_output<kHalfRows>(block, half) + warp % kHalfTiles * kTileRows;
    if (output >= gemm.outputs) return;
    if (gemm.bias || !reader.has_weight) {
      const int row = gemm.weight_row(run.expert, half, output) + lane_id() / 4;
      float bias[2] = {not_a_number(), not_a_number()};
      if (reader.has_weight) bias[0] = gemm.bias_of(row), bias[1] = gemm.bias_of(row + 8);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += bias[i / 2 % 2];
    }

    const int first_token = lane_id() / 4 + (kGated ? 8 * half : 0);
    u16* out = gemm.out + i64(run.first_row + first_token) * gemm.outputs + output + first_of_four_rows();
    const auto store = [&](const float* four_sums, int token) {
      const uint2 values = round_four_rows<Element>(four_sums);
      if (first_token + token < run.rows) *reinterpret_cast<uint2*>(out + token * gemm.outputs) = values;
    };
    if constexpr (kGated) {
      // Of every 16 tokens, the gate's warp finishes the first 8, and the other warp the rest.
#pragma unroll
      for (int round = 0; round < TOKENS; round += kRoundTokens, turn ^= 1) {
        if (round >= run.rows) break;
#pragma unroll
        for (int i = 0; i < kRoundTokens / 16; ++i) {
          const float* own = sums + round / 2 + 8 * i;
          shared().traded[turn][warp][i][lane_id()] = half ? float4{own[0], own[1], own[2], own[3]} : float4{own[4], own[5], own[6], own[7]};
        }
        ptx::sync_warp_pair(1 + warp % kHalfTiles);
#pragma unroll
        for (int i = 0; i < kRoundTokens / 16; ++i) {
          const float* own = sums + round / 2 + 8 * i;
          const float4 got = shared().traded[turn][warp ^ kHalfTiles][i][lane_id()];
          float values[4] = {got.x, got.y, got.z, got.w};
#pragma unroll
          for (int j = 0; j < 4; ++j) values[j] = gemm.activate(half ? values[j] : own[j], half ? own[4 + j] : values[j]);
          store(values, round + 16 * i);
        }
      }
    } else {
#pragma unroll
      for (int token = 0; token < TOKENS; token += 8) {
        if (token % kRoundTokens == 0 && token >= run.rows) break;
        store(sums + token / 2, token);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__((kProducers + kRowTiles) * kLanes, RESIDENT) sm90_experts(const __grid_constant__ Arguments arguments) {
  const ExpertGemm& gemm = arguments.gemm;
  if (threadIdx.x < STAGES) {
    shared().full[threadIdx.x].init(1 + (PACKED ? kRowTiles : 0));
    shared().x_full[threadIdx.x].init(GATHERS ? kGatherers : 1);
    shared().x_empty[threadIdx.x].init(kRowTiles * kLanes);
    shared().empty[threadIdx.x].init(kRowTiles * kLanes);
  } else if (threadIdx.x == kLanes) {
    ptx::prefetch_map(arguments.tiles);
  }
  __syncthreads();
  // Only a kernel that gathers follows the sort directly. In the others, the runs are known and weights need not wait.
  if constexpr (GATHERS) ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start();
  const int warp = warp_id();
  if (warp < kProducers) {
    if constexpr (kManySums) ptx::decrease_registers<72>();
    if constexpr (RESIDENT > 1) ptx::decrease_registers<48>();
    if (GATHERS && threadIdx.x < kGatherers) gather_activations(gemm);
    if (!GATHERS && threadIdx.x == 0) load_activations(arguments);
    if (threadIdx.x == kGatherers) produce_tiles(arguments);
#if PACKED
    if (warp == kProducers - 1) produce_patches(gemm);
#endif
  } else {
    if constexpr (kManySums) ptx::increase_registers<216>();
    if constexpr (RESIDENT > 1) ptx::increase_registers<96>();
    Consumer consumer{gemm, Reader(gemm, warp - kProducers)};
    for_each_block(gemm, [&](const Run& run, int block) { consumer.take(run, block); });
  }
}
