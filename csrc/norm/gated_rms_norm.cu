// out = x / sqrt(mean(x^2) + eps) * weight * silu(gate), for rows of 128, in FP32 and rounded once.
//
// Half a warp holds a row. Each lane sums its squares in ascending order, and a balanced tree reduces the lanes.
#include "activations.cuh"
#include "elements.cuh"
#include "rows.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kColumns = 128;
constexpr int kRowThreads = kColumns / kChunkValues;

struct Arguments {
  Rows x;
  Rows gate;
  const u16* weight;
  u16* out;  // Dense.
  u32 rows;
  float eps;
};

__device__ float widen(const Words& chunk, int i) { return Element::widen(value_at(chunk, i)); }

extern "C" __global__ void __launch_bounds__(THREADS) gated_rms_norm(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const u32 row = blockIdx.x * (THREADS / kRowThreads) + threadIdx.x / kRowThreads;
  const int column = threadIdx.x % kRowThreads * kChunkValues;
  const int end = row < arguments.rows ? kColumns : 0;
  const u16 *x_row = arguments.x[row], *gate_row = arguments.gate[row];
  if (row == 0) ptx::prefetch_to_l2(arguments.weight + column);
  ptx::wait_for_previous_kernel();

  const Words x = load_chunk<ALIGNED>(x_row, column, end);
  const Words gate = load_chunk<ALIGNED>(gate_row, column, end);
  const Words weight = load_chunk<ALIGNED>(arguments.weight, column, end);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) squares = fmaf(widen(x, i), widen(x, i), squares);
#pragma unroll
  for (int distance = 1; distance < kRowThreads; distance *= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
  const float scale = rsqrtf(squares / kColumns + arguments.eps);

  const auto gated = [&](int i) {
    const float silu = widen(gate, i) * fast_sigmoid(widen(gate, i));
    return Element::round(widen(x, i) * scale * widen(weight, i) * silu);
  };
  store_chunk<true>(arguments.out + i64(row) * kColumns, column, end, chunk_of(gated));
}
