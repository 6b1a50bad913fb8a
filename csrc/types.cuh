// Types and tile geometry shared by all kernels. NVRTC has no standard headers.
#pragma once

namespace kernel_routes {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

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

__device__ constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
__device__ inline int lane_id() { return threadIdx.x % kLanes; }

// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0); }

}  // namespace kernel_routes
