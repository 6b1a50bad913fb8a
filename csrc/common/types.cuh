// Types and tile geometry shared by all kernels. NVRTC has no standard headers.
#pragma once

namespace kernel_routes {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The oldest architecture whose instructions the kernel keeps to: 70, 75 or 80. A variant runs on
// any later GPU too. Each has bits of its own.
#ifndef VARIANT
#define VARIANT (__CUDA_ARCH__ >= 800 ? 80 : __CUDA_ARCH__ >= 750 ? 75 : 70)
#endif
constexpr int kVariant = VARIANT;

constexpr int kLanes = 32;
constexpr u32 kAllLanes = 0xffffffff;

// A step is one tensor-core instruction along K. A tile is the unit that a warp fetches.
constexpr int kStepColumns = 16;
constexpr int kTileSteps = 4;
constexpr int kTileColumns = kTileSteps * kStepColumns;
constexpr int kTileRows = 16;

// One 16-byte access, or one lane's share of a 16 x 16 operand.
struct alignas(16) Words {
  u32 word[4];
  __device__ u32& operator[](int i) { return word[i]; }
  __device__ u32 operator[](int i) const { return word[i]; }
};

// A row-major matrix of 16-bit values.
struct Matrix {
  const u16* data;
  i64 stride;
  int rows;
  int columns;
};

struct Range {
  int begin;
  int end;
};

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

__device__ inline u32 rotate_left(u32 value, int bits) { return __funnelshift_l(value, value, bits); }
__device__ constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
__device__ inline int lane_id() { return threadIdx.x % kLanes; }

// Whose share of an mma.m16n8k16 operand this lane holds. Volta's instruction takes the same shares,
// but from other lanes.
__device__ inline int operand_lane(int lane = lane_id()) {
  return kVariant >= 75 ? lane : (lane & 16) + lane % 4 * 4 + lane / 4 % 4;
}

// The mapping is its own inverse.
__device__ inline u32 from_operand_lane(u32 value, int lane) {
  return __shfl_sync(kAllLanes, value, operand_lane(lane));
}

// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0); }

}  // namespace kernel_routes
