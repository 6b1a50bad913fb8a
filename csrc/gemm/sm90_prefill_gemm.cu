// out = x @ weight.T + bias on sm_90, from a packed weight, for batches that are bound by arithmetic.
// kernels/gemm/sm90_prefill_gemm.py sets the macros.
//
// Blocks are persistent, and a tile has 128 rows of the weight and TOKENS tokens. With the SEGMENTS of core.cuh, the
// result has its bits, and a tile may be cut into the two halves of its tree. In the fastest order it is cut anywhere.
// With ACTIVATES, the weight is gate rows and then up rows, a warpgroup takes as many of each, and `out` is
// activation(gate) * up, with the bits of act_and_mul.cu.
#include "activations.cuh"
#include "sm90_pipeline.cuh"
#include "sm90_stream_k.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kHalves = 1 + ACTIVATES, kTileOutputs = kRowTiles * kTileRows / kHalves;
constexpr int kSums = TOKENS / 2;
// Such a tile keeps three levels of the tree in registers, and so takes all that the producers can spare.
constexpr bool kIsNarrowTree = SEGMENTS > 2 && TOKENS <= 128;
constexpr int kProducerRegisters = kIsNarrowTree ? 24 : 40, kConsumerRegisters = kIsNarrowTree ? 240 : 232;

struct Arguments {
  ptx::TensorMap x, tiles, out_windows;
  StoredMatrix weight;
  const u16* bias;
  void* out;
  Workspace workspace;
  Shares shares;
  int tokens, outputs;
  int tile_tokens;  // Up to TOKENS. Tiles share the batch evenly, since a box that overhangs x is slow to load.
  int segment_stages;
  u32 band;  // Tiles that run together come from so many tiles of tokens, to share L2.
};

struct Shared {
  Ring ring;
  // For the middle of the tree, and then for the outputs.
  alignas(alignof(Box)) char scratch[kGroups][SEGMENTS > 2 ? kGroupThreads * kSums * sizeof(float) : ROUND_TOKENS * kLineBytes];
  u32 verdicts[kGroups];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && TOKENS % 8 == 0 && ROUND_TOKENS % 16 == 0 && !(ACTIVATES && OUT_FP32));

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

struct Work : Piece {
  int first_token, first_output;
};

template <class Visit>
__device__ __forceinline__ void for_each_work(const Arguments& arguments, Visit visit) {
  const u32 token_tiles = ceil_div(arguments.tokens, arguments.tile_tokens), row_blocks = ceil_div(arguments.outputs, kTileOutputs);
  arguments.shares.for_each([&](const Piece& piece) {
    const u32 band_start = piece.tile / (arguments.band * row_blocks) * arguments.band;
    const u32 in_band = piece.tile - band_start * row_blocks, height = min(arguments.band, token_tiles - band_start);
    visit(Work{piece, int(band_start + in_band % height) * arguments.tile_tokens, int(in_band / height) * kTileOutputs});
  });
}

// The block's `index`-th row tile, as a place in the weight.
__device__ inline int weight_row_tile(const Arguments& arguments, const Work& work, int index) {
  constexpr int kOutputTiles = kRowTiles / kHalves;
  return (work.first_output + index / kOutputTiles * arguments.outputs) / kTileRows + index % kOutputTiles;
}

__device__ void produce_activations(const Arguments& arguments) {
  ptx::prefetch_map(arguments.x);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Position position;
  for_each_work(arguments, [&](const Work& work) {
#pragma unroll 1
    for (int tile = work.stages.begin; tile < work.stages.end; ++tile, position.advance()) {
      ptx::Barrier& full = ring().claim(position, kActivations);
      full.arrive_and_expect(arguments.tile_tokens * kLineBytes);
      ptx::load_box(ring().stages[position.stage].x, arguments.x, tile * kTileColumns, work.first_token, full);
    }
  });
  if constexpr (!SPLIT_BARRIERS) ring().claim(position, kActivations).arrive();  // As TileProducer::finish.
}

// Weights do not wait for the previous kernel.
__device__ void produce_tiles(const Arguments& arguments) {
  TileProducer producer;
  for_each_work(arguments, [&](const Work& work) {
#pragma unroll 1
    for (int tile = work.stages.begin; tile < work.stages.end; ++tile)
      producer.fill(arguments.tiles, weight_row_tile(arguments, work, 0), weight_row_tile(arguments, work, kHalfTiles), tile);
  });
  producer.finish();
}

__device__ void produce_patches(const Arguments& arguments) {
  PatchProducer producer(arguments.weight);
  for_each_work(arguments, [&](const Work& work) {
    producer.stream(weight_row_tile(arguments, work, lane_id() % kRowTiles), work.stages, [](int) {});
  });
  producer.finish();
}

struct InScratch {
  __device__ Words& operator()(int i) {
    return reinterpret_cast<Words*>(shared().scratch[threadIdx.x / kGroupThreads - 1])[i * kGroupThreads + threadIdx.x % kGroupThreads];
  }
};

__device__ inline int last_stages(const Arguments& arguments) { return arguments.weight.column_tiles - (SEGMENTS - 1) * arguments.segment_stages; }

__device__ __forceinline__ void sum_pair(float (&sums)[kSums], Multiplier<Element>& multiplier, int left_stages, int right_stages) {
  float right[kSums];
  multiplier.sum(sums, left_stages);
  multiplier.sum(right, right_stages);
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] += right[i];
}

// For four segments or eight, none of them empty. The sums of two and of four wait in the fastest place that has room.
__device__ __forceinline__ void sum_tree(float (&sums)[kSums], Multiplier<Element>& multiplier, const Arguments& arguments, bool is_half, int group) {
  using Scratch = SavedInMemory<kSums, InScratch>;
  Choose<kIsNarrowTree, Scratch, SavedInMemory<kSums, OnTheStack<kSums>>> four;
  const int stages = arguments.segment_stages;
#pragma unroll 1
  for (int first = 0; first < SEGMENTS; first += 4) {
    Choose<kIsNarrowTree, SavedInRegisters<kSums>, Scratch> two;
    sum_pair(sums, multiplier, stages, stages);
    if (SEGMENTS == 4 && is_half) return;
    if (first == 0) claim_scratch(group);
    two.save(sums);
    sum_pair(sums, multiplier, stages, first + 4 == SEGMENTS ? last_stages(arguments) : stages);
    two.add_to(sums);
    if (SEGMENTS == 4 || is_half) return;
    reduce_level<1>(sums, four, first / 4);
    if constexpr (!kIsNarrowTree) ptx::keep_on_stack(&four);
  }
}

// A token's line in the scratch has 32 gates and then their 32 ups. A thread takes eight of each.
__device__ __forceinline__ void store_activated(const float (&sums)[kSums], const Arguments& arguments, int warp, int first_token, int tokens,
                                                int first_output) {
  constexpr int kLineThreads = kLineChunks / 2;
  const int group = warp / kGroupWarps, chunk = lane_id() % kLineThreads, output = first_output + chunk * kChunkValues;
  // Lines four apart share no banks, and eight lanes read together.
  const int first_line = warp % kGroupWarps * 8 + lane_id() / 8 + lane_id() / kLineThreads % 2 * 4;
  char* lines = shared().scratch[group];
#pragma unroll
  for (int round = 0; round < TOKENS; round += ROUND_TOKENS) {
    if (round >= tokens) break;
    const int count = min(ROUND_TOKENS, tokens - round);
    sync_group(group);
    write_lines<Element, ROUND_TOKENS>(lines, sums, round, warp);
    sync_group(group);
#pragma unroll 1
    for (int line = first_line; line < count && output < arguments.outputs; line += kGroupThreads / kLineThreads) {
      const Words gates = *reinterpret_cast<Words*>(lines + swizzled(line, chunk));
      const Words ups = *reinterpret_cast<Words*>(lines + swizzled(line, chunk + kLineThreads));
      const auto product = [&](int word, int shift) {
        return activate<Element, GELU_TANH>(Element::widen(gates[word] >> shift)) * Element::widen(ups[word] >> shift);
      };
      Words products;
#pragma unroll
      for (int word = 0; word < 4; ++word) products[word] = Element::round_pair(product(word, 0), product(word, 16));
      *reinterpret_cast<Words*>(static_cast<u16*>(arguments.out) + i64(first_token + round + line) * arguments.outputs + output) = products;
    }
    __syncwarp();
  }
}

__device__ __forceinline__ void consume(const Arguments& arguments, int warp) {
  const int group = warp / kGroupWarps, row_tile = ACTIVATES ? gated_row_tile(warp) : warp;
  const StoredHeader header = *arguments.weight.header;
  const bool has_weight = is_usable(arguments.weight, header);
  Multiplier<Element> multiplier(row_tile, header.base);
  ptx::wait_for_previous_kernel();
  for_each_work(arguments, [&](const Work& work) {
    float sums[kSums];
    const bool is_cut = arguments.shares.is_cut(work);
    if constexpr (SEGMENTS > 2)
      sum_tree(sums, multiplier, arguments, is_cut, group);
    else if constexpr (SEGMENTS == 2)
      sum_pair(sums, multiplier, arguments.segment_stages, last_stages(arguments));
    else
      multiplier.sum(sums, work.stages.end - work.stages.begin);
    if (is_cut && !arguments.workspace.join<kGroups>(sums, arguments.shares, work.tile, group, shared().verdicts[group])) return;
    if (!has_weight) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = __uint_as_float(0x7fffffff);
    }
    const int first_row = weight_row_tile(arguments, work, row_tile) * kTileRows;
    if (arguments.bias) add_bias<Element>(sums, arguments.bias, kHalves * arguments.outputs, first_row);
    const int tokens = min(arguments.tile_tokens, arguments.tokens - work.first_token), first_output = work.first_output + group * kTileOutputs / kGroups;
    if constexpr (ACTIVATES)
      store_activated(sums, arguments, warp, work.first_token, tokens, first_output);
    else if constexpr (OUT_FP32)
      store_fp32(sums, arguments.out, work.first_token + tokens, arguments.outputs, work.first_token, first_row);
    else
      store_lines<Element, ROUND_TOKENS>(sums, shared().scratch[group], arguments.out_windows, warp, work.first_token, tokens, first_output);
  });
  ptx::wait_until_boxes_are_read();
}

extern "C" __global__ void __launch_bounds__(kGroupThreads + kConsumers, 1) sm90_prefill_gemm(const __grid_constant__ Arguments arguments) {
  ring().init(1);
  if (threadIdx.x == kLanes) {
    ptx::prefetch_map(arguments.tiles);
    ptx::prefetch_map(arguments.out_windows);
  }
  __syncthreads();
  const int warp = warp_id();
  if (warp < kGroupWarps) {
    ptx::decrease_registers<kProducerRegisters>();
    if (warp == 2)
      produce_patches(arguments);
    else if (threadIdx.x == 0)
      produce_activations(arguments);
    else if (threadIdx.x == kLanes)
      produce_tiles(arguments);
  } else {
    ptx::increase_registers<kConsumerRegisters>();
    consume(arguments, warp - kGroupWarps);
  }
}
