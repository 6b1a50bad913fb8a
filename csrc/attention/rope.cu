// Rotates the halves of each head of q and k by the token's row of a table: cosines, then sines.
// If the table is narrower than a head, only that many leading columns turn, and the rest are copied.
//
// The table has the heads' type, so every product is exact in FP32. The bits are those of any device.
#include "elements.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

struct Arguments {
  Matrix inputs[2];  // A token's heads are side by side.
  u16* outputs[2];   // Dense.
  Matrix table;
  const i64* positions;
  float direction;  // -1 turns back, for the gradient.
  int head_size;
};

extern "C" __global__ void __launch_bounds__(THREADS) rope(const __grid_constant__ Arguments arguments) {
  const int token = blockIdx.x, half = arguments.table.columns / 2;
  int pair = blockIdx.y * THREADS + threadIdx.x;
  const bool is_key = pair >= arguments.inputs[0].columns / 2;
  if (is_key) pair -= arguments.inputs[0].columns / 2;
  const Matrix& x = arguments.inputs[is_key];
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (pair >= x.columns / 2) return;

  const int angle = pair % (arguments.head_size / 2), column = 2 * pair - (angle < half ? angle : 0);
  const u16* in = x.data + token * x.stride + column;
  u16* out = arguments.outputs[is_key] + i64(token) * x.columns + column;
  if (angle >= half) {
    out[0] = in[0];
    out[1] = in[1];
    return;
  }
  const float first = Element::widen(in[0]), second = Element::widen(in[half]);
  float cosine = __uint_as_float(0x7fffffff), sine = cosine;  // Past the table, NaN.
  if (const u64 position = arguments.positions[token]; position < arguments.table.rows) {
    const u16* row = arguments.table.data + position * arguments.table.stride + angle;
    cosine = Element::widen(row[0]), sine = arguments.direction * Element::widen(row[half]);
  }
  out[0] = Element::round(first * cosine - second * sine);
  out[half] = Element::round(second * cosine + first * sine);
}
