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
};

struct Fp16 {
  static constexpr bool kIsFp16 = true;

  __device__ static float widen(u16 bits) { return ptx::widen_fp16(bits); }
  __device__ static u16 round(float value) { return ptx::round_to_fp16(value); }

  __device__ static u32 from_bf16_pair(u32 pair) {
    const float first = __uint_as_float(pair << 16), second = __uint_as_float(pair & 0xffff0000);
    if constexpr (kVariant >= 80) return ptx::round_to_fp16_pair(first, second);
    return round(first) | u32(round(second)) << 16;
  }
};

}  // namespace kernel_routes
