// What the kernels between two GEMMs share: rows that are read and written 16 bytes at a time.
//
// They let the next kernel start before they wait for the previous one. A GEMM that follows then
// fetches its weights while the GEMM ahead of them still runs. Every thread must still wait,
// since the next kernel takes this one's end for the end of all earlier ones.
#pragma once

#include "types.cuh"

namespace kernel_routes {

// A chunk is the values in one Words.
constexpr int kChunkValues = sizeof(Words) / sizeof(u16);

__device__ inline u16 value_at(const Words& chunk, int i) { return chunk[i / 2] >> i % 2 * 16; }

template <class Value>
__device__ inline Words chunk_of(Value value) {
  Words chunk;
#pragma unroll
  for (int i = 0; i < kChunkValues; i += 2) chunk[i / 2] = value(i) | u32(value(i + 1)) << 16;
  return chunk;
}

// Rows in groups, such as the heads of each token in a slice of a wider tensor.
struct Rows {
  const u16* data;
  i64 group_stride;
  i64 row_stride;
  u32 group_rows;

  __device__ const u16* operator[](u32 row) const { return data + row / group_rows * group_stride + row % group_rows * row_stride; }
};

// Columns from `end` on read as zeros. With kAligned, a chunk lies on one side of it.
template <bool kAligned>
__device__ inline Words load_chunk(const u16* row, int column, int end) {
  if constexpr (!kAligned) return chunk_of([&](int i) -> u16 { return column + i < end ? row[column + i] : 0; });
  Words chunk{};
  if (column < end) chunk = *reinterpret_cast<const Words*>(row + column);
  return chunk;
}

template <bool kAligned>
__device__ inline void store_chunk(u16* row, int column, int end, const Words& chunk) {
  if constexpr (kAligned) {
    if (column < end) *reinterpret_cast<Words*>(row + column) = chunk;
  } else {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i)
      if (column + i < end) row[column + i] = value_at(chunk, i);
  }
}

}  // namespace kernel_routes
