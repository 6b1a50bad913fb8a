// activation(gate) * up, for [gate, up] = x @ weight.T + bias on a stored weight. It has the bits of decode_gemm.cu
// followed by act_and_mul.cu. kernels/gemm/decode_gemm_activated.py sets the macros.
//
// A block takes as many gate rows as up rows. With PAIRED, a cluster of two blocks does, which keeps blocks small.
// The rounded halves meet in an inbox in shared memory, which is the second block's in a cluster.
#include "activations.cuh"
#include "core.cuh"
#include "reader.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;
using Block = Core<Element, SEGMENTS, ROW_TILES, TOKENS, STAGES, true>;

constexpr int kBlocks = 1 + PAIRED, kHalfTiles = kBlocks * ROW_TILES / 2, kHalfRows = kHalfTiles * kTileRows;
using Inbox = u16[TOKENS][2 * kHalfRows];
static_assert(kBlocks * ROW_TILES % 2 == 0 && Block::kSharedBytes + sizeof(Inbox) == SHARED_BYTES);

struct Arguments {
  Matrix x;
  StoredMatrix weight;
  const u16* bias;
  u16* out;
  int outputs;  // The rows of the gate, which are whole tiles.
};

#if PAIRED
#define GROUPING __cluster_dims__(2, 1, 1)

// A cluster's inbox exists once both blocks have started.
__device__ inline void* open_inbox(void* own) { return ptx::wait_for_cluster(), ptx::in_block(own, 1); }
__device__ inline void close_inbox() { ptx::arrive_at_cluster<true>(), ptx::wait_for_cluster(); }
#else
#define GROUPING

__device__ inline void* open_inbox(void* own) { return own; }
__device__ inline void close_inbox() { __syncthreads(); }
#endif

extern "C" __global__ void __launch_bounds__(Block::kThreads, BLOCKS) GROUPING
    decode_gemm_activated(const __grid_constant__ Arguments arguments) {
  if constexpr (PAIRED) ptx::arrive_at_cluster<false>();
  const int place = blockIdx.x % kBlocks, first_output = blockIdx.x / kBlocks * kHalfRows;
  // Maps a row of the inbox, which holds the gate's rows and then up's, to a row of the weight.
  const auto weight_row = [&](int row) { return row / kHalfRows * arguments.outputs + first_output + row % kHalfRows; };
  Block block(arguments.x, place, 0);
  const bool has_weight = block.accumulate<StoredReader<Element>>(
      arguments.weight, [&](int r) { return weight_row(place * Block::kRows + r * kTileRows) / kTileRows; });

  Inbox& inbox = *static_cast<Inbox*>(open_inbox(ptx::shared_memory() + Block::kSharedBytes));
  block.reduce(2 * kHalfRows, [&](int token, int row, float sum) {
    if (!has_weight) sum = __uint_as_float(0x7fffffff);
    finish<Element>(sum, arguments.bias, min(weight_row(row), 2 * arguments.outputs - 1), inbox[token], false, row);
  });
  close_inbox();
#pragma unroll 1
  for (int i = threadIdx.x; place == kBlocks - 1 && i < arguments.x.rows * kHalfRows; i += Block::kThreads) {
    const int token = i / kHalfRows, row = i % kHalfRows;
    const float gate = Element::widen(inbox[token][row]), up = Element::widen(inbox[token][kHalfRows + row]);
    if (first_output + row < arguments.outputs)
      arguments.out[i64(token) * arguments.outputs + first_output + row] = Element::round(activate<Element, GELU_TANH>(gate) * up);
  }
}
