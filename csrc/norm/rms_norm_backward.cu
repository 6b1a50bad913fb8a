// The gradients of rms_norm.cu, in FP32. That of x is rounded once.
//
// ROW_THREADS threads are a team, which takes rows in turn. It reads each row twice, the second time from the cache.
// Each team leaves its own sum of the weight's gradient, for the caller to add up.
#include "elements.cuh"
#include "row_sum.cuh"
#include "rows.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

struct Arguments {
  Rows x;
  Rows of_out;
  Rows of_sum;  // The gradient that reaches x past the norm. Its data may be null.
  const u16* weight;
  u16* of_x;         // Dense.
  float* of_weight;  // [teams, CHUNKS * ROW_THREADS * kChunkValues]
  u32 rows;
  int columns;
  float eps;
  float offset;
};

constexpr int kBlockTeams = THREADS / ROW_THREADS;

struct alignas(16) ChunkSums {
  float values[kChunkValues];
};

__device__ float widen(const Words& chunk, int i) { return Element::widen(value_at(chunk, i)); }
__device__ int first_column(int chunk) { return (chunk * ROW_THREADS + threadIdx.x % ROW_THREADS) * kChunkValues; }

struct Chunk {
  Words x;
  Words of_out;
  Words weight;
  float offset;

  __device__ Chunk(const Arguments& arguments, u32 row, int column, int end)
      : x(load_chunk<ALIGNED>(arguments.x[row], column, end)),
        of_out(load_chunk<ALIGNED>(arguments.of_out[row], column, end)),
        weight(load_chunk<ALIGNED>(arguments.weight, column, end)),
        offset(arguments.offset) {}

  __device__ float of_normed(int i) const { return widen(of_out, i) * (widen(weight, i) + offset); }
};

__device__ __forceinline__ void take_row(const Arguments& arguments, u32 row, ChunkSums (&of_weight)[CHUNKS]) {
  const int end = row < arguments.rows ? arguments.columns : 0;
  float squares = 0;
  float along = 0;
#pragma unroll 2
  for (int c = 0; c < CHUNKS; ++c) {
    const Chunk chunk(arguments, row, first_column(c), end);
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      squares = fmaf(widen(chunk.x, i), widen(chunk.x, i), squares);
      along = fmaf(widen(chunk.x, i), chunk.of_normed(i), along);
    }
  }
  // Each sum's barrier also keeps the other's shared memory from being overwritten too soon.
  float* warp_sums = reinterpret_cast<float*>(ptx::shared_memory());
  squares = sum_over_row(squares, warp_sums);
  along = sum_over_row(along, warp_sums + THREADS / kLanes);
  if (row >= arguments.rows) return;

  const float scale = 1 / sqrtf(squares / arguments.columns + arguments.eps);
  const float mean_along = along * scale / arguments.columns;
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    const Chunk chunk(arguments, row, first_column(c), end);
    const Words of_sum = load_chunk<ALIGNED>(arguments.of_sum[row], first_column(c), arguments.of_sum.data ? end : 0);
    const auto normed = [&](int i) { return widen(chunk.x, i) * scale; };
    const auto of_x = [&](int i) { return Element::round(fmaf(fmaf(normed(i), -mean_along, chunk.of_normed(i)), scale, widen(of_sum, i))); };
    store_chunk<ALIGNED>(arguments.of_x + i64(row) * arguments.columns, first_column(c), end, chunk_of(of_x));
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) of_weight[c].values[i] = fmaf(widen(chunk.of_out, i), normed(i), of_weight[c].values[i]);
  }
}

// Before Hopper, the compiler would spill to fit one more block. Zero leaves the choice to it.
constexpr int kLeastBlocks = __CUDA_ARCH__ < 900 ? 1 : 0;

extern "C" __global__ void __launch_bounds__(THREADS, kLeastBlocks) rms_norm_backward(const __grid_constant__ Arguments arguments) {
  ptx::wait_for_previous_kernel();
  const int team_in_block = threadIdx.x / ROW_THREADS;
  ChunkSums of_weight[CHUNKS] = {};
#pragma unroll 1
  for (u32 first_row = blockIdx.x * kBlockTeams; first_row < arguments.rows; first_row += gridDim.x * kBlockTeams)
    take_row(arguments, first_row + team_in_block, of_weight);

  const i64 team = blockIdx.x * kBlockTeams + team_in_block;
  float* team_sums = arguments.of_weight + team * CHUNKS * ROW_THREADS * kChunkValues;
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) *reinterpret_cast<ChunkSums*>(team_sums + first_column(c)) = of_weight[c];
}
