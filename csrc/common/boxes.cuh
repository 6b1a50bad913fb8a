// How 16-bit operands lie in shared memory: lines of 128 bytes, in Hopper's 128-byte swizzle.
#pragma once

#include "ptx.cuh"

namespace kernel_routes {

constexpr int kBoxSide = kTileColumns;
constexpr int kLineBytes = kBoxSide * sizeof(u16);
constexpr int kLineChunks = kLineBytes / sizeof(Words);
constexpr int kChunkValues = kBoxSide / kLineChunks;

// A line is a row of the operand or, if that is transposed, a column.
struct alignas(8 * kLineBytes) Box {
  char bytes[kBoxSide * kLineBytes];
};

// Where a 16-byte chunk lies, so that the same chunk of eight lines falls in different banks.
__device__ inline int swizzled(int line, int chunk) {
  return line * kLineBytes + (chunk ^ (line % kLineChunks)) * sizeof(Words);
}

// Copies the next 16 bytes of a row that has `values_left` more, and pads them with zeros.
template <bool kAligned>
__device__ inline void copy_chunk(char* shared, const u16* global, int values_left) {
  if constexpr (kAligned) {
    ptx::copy_async(shared, global, values_left > 0);
  } else {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) reinterpret_cast<u16*>(shared)[i] = i < values_left ? global[i] : 0;
  }
}

}  // namespace kernel_routes
