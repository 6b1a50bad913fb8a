// The 16-bit number types. A u32 holds a pair, the first in its low half.
#pragma once

#include "ptx.cuh"

namespace kernel_routes {

struct Bf16 {
  static constexpr bool kIsFp16 = false;

  __device__ static float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  __device__ static u32 from_bf16_pair(u32 pair) { return pair; }

  __device__ static u16 round(float value) {
    if constexpr (kVariant >= 80) return ptx::round_to_bf16(value);
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  __device__ static u32 round_pair(float first, float second) { return ptx::round_to_bf16_pair(first, second); }
};

struct Fp16 {
  static constexpr bool kIsFp16 = true;

  __device__ static float widen(u16 bits) { return ptx::widen_fp16(bits); }
  __device__ static u16 round(float value) { return ptx::round_to_fp16(value); }

  __device__ static u32 round_pair(float first, float second) {
    if constexpr (kVariant >= 80) return ptx::round_to_fp16_pair(first, second);
    return round(first) | u32(round(second)) << 16;
  }

  __device__ static u32 from_bf16_pair(u32 pair) {
    return round_pair(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  }
};

// How every sum ends: the bias, if there is one, and then the only rounding.
template <class Element>
__device__ inline void finish(float sum, const u16* bias, int column, void* out, bool out_is_fp32, i64 place) {
  if (bias) sum += Element::widen(bias[column]);
  if (out_is_fp32)
    static_cast<float*>(out)[place] = sum;
  else
    static_cast<u16*>(out)[place] = Element::round(sum);
}

}  // namespace kernel_routes
