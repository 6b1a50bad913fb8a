// out = a @ b.T + bias for large batches, with the bits of core.cuh: on any GPU from sm_80, and for
// any alignment. gemm_hopper.cu is faster where it applies. kernels/gemm.py sets the macros.
#include "boxes.cuh"
#include "elements.cuh"
#include "segments.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

// A block takes 128 x 64 outputs, and a warp 32 x 32: the tree keeps four sums of each in registers.
constexpr int kThreads = 8 * kLanes;
constexpr int kWarpSide = 32;
constexpr int kSums = kWarpSide * kWarpSide / kLanes;

// The matrices are described as they lie in memory, transposed or not.
struct Arguments {
  Matrix a, b;
  Product product;
  const u16* bias;
  void* out;
};

struct Stage {
  Box a[2], b;
};
static_assert(STAGES * sizeof(Stage) == SHARED_BYTES);

template <bool kTransposed>
__device__ void fetch(Box& box, const Matrix& matrix, int first_row, int k) {
#pragma unroll
  for (int pass = 0; pass < kBoxSide * kLineChunks / kThreads; ++pass) {
    const int line = (pass * kThreads + threadIdx.x) / kLineChunks, chunk = threadIdx.x % kLineChunks;
    const int row = (kTransposed ? k : first_row) + line, column = (kTransposed ? first_row : k) + chunk * kChunkValues;
    copy_chunk<ALIGNED>(box.bytes + swizzled(line, chunk), matrix.data + row * matrix.stride + column,
                        row < matrix.rows ? matrix.columns - column : 0);
  }
}

// 16 rows of one step, as the left operand of mma.m16n8k16.
template <bool kTransposed>
__device__ Words read(const Box& box, int first_row, int step) {
  const int line = lane_id() % 8, rows = first_row / 8 + lane_id() / 8 % 2, columns = 2 * step + lane_id() / 16;
  const int place = kTransposed ? swizzled(8 * columns + line, rows) : swizzled(8 * rows + line, columns);
  return ptx::load_matrices<kTransposed>(box.bytes + place);
}

__device__ void multiply(float (&sums)[kSums], const Stage& stage, int row, int column, int step) {
  Words a[2], b[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    a[i] = read<A_TRANSPOSED>(stage.a[row / kBoxSide], row % kBoxSide + 16 * i, step);
    b[i] = read<B_TRANSPOSED>(stage.b, column + 16 * i, step);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Words& pair = b[i / 2 % 2];
    ptx::mma_16x8x16<FP16>(reinterpret_cast<float(&)[4]>(sums[4 * i]), a[i / 4], pair[i % 2], pair[i % 2 + 2]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) gemm(const __grid_constant__ Arguments arguments) {
  const Product& product = arguments.product;
  Stage* ring = reinterpret_cast<Stage*>(ptx::shared_memory());
  const int row_blocks = ceil_div(product.rows, 2 * kBoxSide), split = blockIdx.y;
  const int first_row = blockIdx.x % row_blocks * 2 * kBoxSide, first_column = blockIdx.x / row_blocks * kBoxSide;
  const int warp_row = warp_id() / 2 * kWarpSide, warp_column = warp_id() % 2 * kWarpSide;
  const int segment_tiles = ceil_div(product.segment_depth, kBoxSide);

  const auto fetch_tile = [&](int tile) {
    if (tile < SEGMENTS * segment_tiles) {
      const int k = product.segment(split * SEGMENTS + tile / segment_tiles).begin + tile % segment_tiles * kBoxSide;
      Stage& stage = ring[tile % STAGES];
      fetch<A_TRANSPOSED>(stage.a[0], arguments.a, first_row, k);
      fetch<A_TRANSPOSED>(stage.a[1], arguments.a, first_row + kBoxSide, k);
      fetch<B_TRANSPOSED>(stage.b, arguments.b, first_column, k);
    }
    ptx::commit_copies();
  };
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
#pragma unroll 1
  for (int tile = 0; tile < STAGES - 1; ++tile) fetch_tile(tile);

  float sums[kSums];
  int tile = 0;
  walk_tree<SEGMENTS, SavedInRegisters<kSums>>(sums, split * SEGMENTS, [&](float (&leaf)[kSums], int index) {
    const Range segment = product.segment(index);
#pragma unroll
    for (int i = 0; i < kSums; ++i) leaf[i] = 0;
#pragma unroll 1
    for (int k = segment.begin; k < segment.begin + product.segment_depth; k += kBoxSide, ++tile) {
      ptx::wait_for_copies<STAGES - 2>();
      __syncthreads();
      fetch_tile(tile + STAGES - 1);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step)
        if (k + step * kStepColumns < segment.end) multiply(leaf, ring[tile % STAGES], warp_row, warp_column, step);
    }
  });

#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const int row = first_row + warp_row + i / 16 * 16 + i / 2 % 2 * 8 + lane_id() / 4;
    const int column = first_column + warp_column + i / 4 % 4 * 8 + lane_id() % 4 * 2 + i % 2;
    if (row < product.rows && column < product.columns)
      finish<Element>(sums[i], arguments.bias, column, arguments.out, OUT_FP32,
                      (i64(split) * product.rows + row) * product.columns + column);
  }
}
