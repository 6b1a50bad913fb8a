// One of the experts' two GEMMs on sm_90, for packed weights and long runs.
// kernels/moe/sm90_prefill_experts.py sets the macros.
//
// Blocks are persistent. Runs differ in length, so each block takes its next tile from a counter, and a run takes the
// narrowest wgmma that holds it. In the first GEMM, x has a row for each token, which two warps gather by ordinary
// copies. In the second, a run's rows are together.
#include "expert_gemm.cuh"
#include "sm90_pipeline.cuh"

using namespace kernel_routes;

constexpr int kHalfRows = kHalfTiles * kTileRows;
constexpr int kGatherers = 2 * kLanes, kXWriters = kGated ? kGatherers : 1;
constexpr int kLeastWidth = 64, kWidthStep = 32;  // With more widths, the assembler runs out of registers.
constexpr int kBand = 8;  // Tiles that run together come from so many runs, to share L2.
static_assert(SPLIT_BARRIERS);

struct Arguments {
  ptx::TensorMap tiles, x, out_windows;
  ExpertGemm gemm;
};

struct alignas(16) Work {
  int expert, first_row;
  int rows;  // None after the last.
  int block;
};

// The first GEMM's warps trade sums there. Trades alternate between two buffers, so one barrier each will do.
using Traded = float4[2][kRowTiles][ROUND_TOKENS / 16][kLanes];
using Lines = char[kGroups][ROUND_TOKENS * kLineBytes];

struct Shared {
  Ring ring;
  alignas(alignof(Box)) Choose<kGated, Traded, Lines> scratch;
  Work work;
  ptx::Barrier work_full, work_empty;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
__device__ inline Range tiles_of(const ExpertGemm& gemm) { return {0, gemm.stored.column_tiles}; }

// The block's `index`-th row tile, as a place in the weight.
__device__ inline int weight_row_tile(const ExpertGemm& gemm, const Work& work, int index) {
  const int half = index / kHalfTiles;
  return gemm.weight_row(work.expert, half, gemm.first_output<kHalfRows>(work.block, half)) / kTileRows + index % kHalfTiles;
}

// Posts the next tile as soon as every role has begun this one.
__device__ void deal_work(const ExpertGemm& gemm) {
  const u32 runs = read_fresh(gemm.routing.run_count), blocks = gemm.blocks_of_a_run<kHalfRows>();
  int parity = 0;
#pragma unroll 1
  for (u32 i = blockIdx.x;; parity ^= 1) {
    Work work{};
    if (i < runs * blocks) {
      const u32 first = i / (kBand * blocks) * kBand, in_band = i - first * blocks, height = min(kBand, runs - first);
      const Run run = gemm.routing.sorted_run(first + in_band % height);
      work = {run.expert, run.first_row, run.rows, int(in_band / height)};
    }
    shared().work = work;
    shared().work_full.arrive();
    if (!work.rows) return;
#pragma unroll 1
    for (int tile = 0; tile < kRowTiles; ++tile)
      ptx::prefetch_to_l2(gemm.stored.index() + gemm.stored.tile_at(weight_row_tile(gemm, work, tile), 0));
    shared().work_empty.wait(parity);
    i = gridDim.x + atomicAdd(gemm.routing.dealt_tiles(kGated), 1);
  }
}

template <class Visit>
__device__ __forceinline__ void for_each_work(Visit visit) {
#pragma unroll 1
  for (int parity = 0;; parity ^= 1) {
    shared().work_full.wait(parity);
    const Work work = shared().work;
    shared().work_empty.arrive();
    if (!work.rows) return;
    visit(work);
  }
}

// Lines past the run's end keep what they held, which reaches only outputs that nobody stores.
__device__ void gather_activations(const ExpertGemm& gemm) {
  constexpr int kPassRows = kGatherers / kLineChunks, kPasses = TOKENS / kPassRows;
  const int line = threadIdx.x / kLineChunks, chunk = threadIdx.x % kLineChunks;
  const u32 row_chunks = gemm.x.stride / kChunkValues;
  Position position;
  for_each_work([&](const Work& work) {
    u32 starts[kPasses];  // In chunks.
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      starts[pass] = gemm.routing.token_of_row[work.first_row + min(pass * kPassRows + line, work.rows - 1)] * row_chunks;
#pragma unroll 1
    for (int column = chunk * kChunkValues; column < tiles_of(gemm).end * kTileColumns; column += kTileColumns) {
      const Words* source = reinterpret_cast<const Words*>(gemm.x.data + column);
      char* target = ring().stages[position.stage].x + swizzled(line, chunk);
      ptx::Barrier& full = ring().claim(position, kActivations);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kPassRows % 32 == 0 && pass * kPassRows >= work.rows) break;
        ptx::pin(starts[pass]);  // Without this, each becomes an address outside this loop, and they spill.
        ptx::copy_async(target + pass * kPassRows * kLineBytes, source + starts[pass], column < gemm.x.columns);
      }
      full.arrive_after_copies();
      position.advance();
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
  Position position;
  for_each_work([&](const Work& work) {
#pragma unroll 1
    for (int tile = 0; tile < tiles_of(arguments.gemm).end; ++tile, position.advance()) {
      ptx::Barrier& full = ring().claim(position, kActivations);
      full.arrive_and_expect(ceil_div(work.rows, kWidthStep) * kWidthStep * kLineBytes);
#pragma unroll 1
      for (int row = 0; row < work.rows; row += kWidthStep)
        ptx::load_box(ring().stages[position.stage].x + row * kLineBytes, arguments.x, tile * kTileColumns, work.first_row + row, full);
    }
  });
}

__device__ void produce_weights(const Arguments& arguments) {
  const ExpertGemm& gemm = arguments.gemm;
  TileProducer tiles;
  PatchProducer patches(gemm.stored);
  for_each_work([&](const Work& work) {
    const int first_half = weight_row_tile(gemm, work, 0), second_half = weight_row_tile(gemm, work, kHalfTiles);
    patches.stream(weight_row_tile(gemm, work, lane_id() % kRowTiles), tiles_of(gemm), [&](int tile) {
      if (lane_id() == 0) tiles.fill(arguments.tiles, first_half, second_half, tile);
      __syncwarp();
    });
  });
  if (lane_id() == 0) tiles.finish();
  patches.finish();
}

class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Arguments& arguments, int warp)
      : arguments_(arguments),
        warp_(warp),
        row_tile_(kGated ? gated_row_tile(warp) : warp),
        has_weight_(is_usable(arguments.gemm.stored, *arguments.gemm.stored.header)),
        multiplier_(row_tile_, arguments.gemm.stored.header->base) {}

  // Each width has its own sums and epilogue. If widths shared them, the assembler would serialise the wgmmas.
  template <int kLeast, int kMost>
  __device__ __forceinline__ void take(const Work& work) {
    constexpr int kMiddle = kLeast + (kMost - kLeast) / kWidthStep / 2 * kWidthStep;
    if constexpr (kLeast == kMost)
      multiply<kMost / 2>(work);
    else if (work.rows <= kMiddle)
      take<kLeast, kMiddle>(work);
    else
      take<kMiddle + kWidthStep, kMost>(work);
  }

 private:
  template <int kSums>
  __device__ __forceinline__ void multiply(const Work& work) {
    const ExpertGemm& gemm = arguments_.gemm;
    float sums[kSums];
    multiplier_.sum(sums, tiles_of(gemm).end);
    const int half = row_tile_ / kHalfTiles, first_output = gemm.first_output<kHalfRows>(work.block, half);
    const int output = first_output + row_tile_ % kHalfTiles * kTileRows;
    if ((gemm.bias || !has_weight_) && output < gemm.outputs) {
      const int row = gemm.weight_row(work.expert, half, output) + lane_id() / 4;
      float bias[2] = {not_a_number(), not_a_number()};
      if (has_weight_) bias[0] = gemm.bias_of(row), bias[1] = gemm.bias_of(row + 8);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += bias[i / 2 % 2];
    }
    if constexpr (!kGated)
      store_lines<Element, ROUND_TOKENS>(sums, reinterpret_cast<Lines&>(shared().scratch)[half], arguments_.out_windows, warp_, work.first_row, work.rows, first_output);
    else if (output < gemm.outputs)
      store_activated(sums, work, half, output);
  }

  // Of every 16 tokens, the gate's warp finishes the first 8, and its partner the rest.
  template <int kSums>
  __device__ __forceinline__ void store_activated(const float (&sums)[kSums], const Work& work, int half, int output) {
    const ExpertGemm& gemm = arguments_.gemm;
    Traded& traded = reinterpret_cast<Traded&>(shared().scratch);
    const int first_token = lane_id() / 4 + 8 * half;
    u16* out = gemm.out + i64(work.first_row + first_token) * gemm.outputs + output + first_of_four_rows();
#pragma unroll
    for (int round = 0; round < 2 * kSums; round += ROUND_TOKENS, turn_ ^= 1) {
#pragma unroll
      for (int token = round; token < min(round + ROUND_TOKENS, 2 * kSums); token += 16) {
        const float* own = sums + token / 2;
        traded[turn_][row_tile_][(token - round) / 16][lane_id()] = half ? float4{own[0], own[1], own[2], own[3]} : float4{own[4], own[5], own[6], own[7]};
      }
      ptx::sync_warp_pair(1 + row_tile_ % kHalfTiles);
#pragma unroll
      for (int token = round; token < min(round + ROUND_TOKENS, 2 * kSums); token += 16) {
        const float* own = sums + token / 2;
        const float4 got = traded[turn_][row_tile_ ^ kHalfTiles][(token - round) / 16][lane_id()];
        float values[4] = {got.x, got.y, got.z, got.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] = gemm.activate(half ? values[j] : own[j], half ? own[4 + j] : values[j]);
        const uint2 rounded = round_four_rows<Element>(values);
        if (first_token + token < work.rows) *reinterpret_cast<uint2*>(out + token * gemm.outputs) = rounded;
      }
    }
  }

  const Arguments& arguments_;
  int warp_, row_tile_;
  bool has_weight_;
  Multiplier<Element, kGated> multiplier_;
  int turn_ = 0;
};

extern "C" __global__ void __launch_bounds__(kGroupThreads + kConsumers, 1) sm90_prefill_experts(const __grid_constant__ Arguments arguments) {
  ring().init(kXWriters);
  if (threadIdx.x == kLanes) {
    shared().work_full.init(1);
    shared().work_empty.init(kXWriters + kLanes + kConsumers);
    ptx::prefetch_map(arguments.tiles);
  }
  __syncthreads();
  // The first GEMM follows the sort directly. In the second, the runs are known and weights need not wait.
  if constexpr (kGated) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }
  const int warp = warp_id();
  if (warp < kGroupWarps) {
    ptx::decrease_registers<kGated ? 72 : 40>();
    if (kGated && threadIdx.x < kGatherers) gather_activations(arguments.gemm);
    if (!kGated && threadIdx.x == 0) load_activations(arguments);
    if (warp == 2) produce_weights(arguments);
    if (threadIdx.x == 3 * kLanes) deal_work(arguments.gemm);
  } else {
    ptx::increase_registers<kGated ? 216 : 232>();
    Consumer consumer(arguments, warp - kGroupWarps);
    for_each_work([&](Work work) {
      work.rows = __shfl_sync(kAllLanes, work.rows, 0);  // So the compiler knows that the warp branches as one.
      consumer.take<kLeastWidth, TOKENS>(work);
    });
    ptx::wait_until_boxes_are_read();
  }
}
