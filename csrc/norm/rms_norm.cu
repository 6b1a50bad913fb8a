// out = x / sqrt(mean(x^2) + eps) * (weight + offset), in FP32 and rounded once. With a residual, x is
// first replaced by the rounded sum of the two, so that adding here or beforehand gives the same bits.
//
// ROW_THREADS threads hold a row in registers, and take its chunks in turn. Each sums its squares in
// ascending order, and a balanced tree reduces the threads. That depends on the width alone, and each step is
// correctly rounded, so every GPU gives the bits of the CPU path.
#include "elements.cuh"
#include "row_sum.cuh"
#include "rows.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

struct Arguments {
  Rows x;
  Rows residual;  // Its data may be null.
  const u16* weight;
  u16* out;  // Both are dense.
  u16* sum;
  u32 rows;
  int columns;
  float eps;
  float offset;
};

__device__ float widen(const Words& chunk, int i) { return Element::widen(value_at(chunk, i)); }

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const u32 row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  const i64 place = i64(row) * arguments.columns;
  const int end = row < arguments.rows ? arguments.columns : 0;
  const auto column = [](int chunk) -> int { return (chunk * ROW_THREADS + threadIdx.x % ROW_THREADS) * kChunkValues; };
  const u16 *x_row = arguments.x[row], *residual_row = arguments.residual[row];
  const bool adds = arguments.residual.data;

  // The previous kernel may be writing the weight, so it can only be prefetched to L2.
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c)
    if (row == 0 && column(c) < end) ptx::prefetch_to_l2(arguments.weight + column(c));
  ptx::wait_for_previous_kernel();

  Words x[CHUNKS], residual[CHUNKS], weight[CHUNKS];
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    x[c] = load_chunk<ALIGNED>(x_row, column(c), end);
    residual[c] = load_chunk<ALIGNED>(residual_row, column(c), adds ? end : 0);
    weight[c] = load_chunk<ALIGNED>(arguments.weight, column(c), end);
  }

  float squares = 0;
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    if (adds) {
      x[c] = chunk_of([&](int i) { return Element::round(widen(x[c], i) + widen(residual[c], i)); });
      store_chunk<ALIGNED>(arguments.sum + place, column(c), end, x[c]);
    }
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) squares += widen(x[c], i) * widen(x[c], i);
  }
  squares = sum_over_row(squares, reinterpret_cast<float*>(ptx::shared_memory()));
  const float scale = 1 / sqrtf(squares / arguments.columns + arguments.eps);

#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    const auto normed = [&](int i) { return Element::round(widen(x[c], i) * scale * (widen(weight[c], i) + arguments.offset)); };
    store_chunk<ALIGNED>(arguments.out + place, column(c), end, chunk_of(normed));
  }
}
