// What Hopper's persistent kernels share: their ring of stages, and the order in which blocks take tiles.
#pragma once

#include "segments.cuh"

namespace kernel_routes {

template <int kStages>
struct RingPosition {
  int stage = 0;
  int parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Output tiles of kRows x kColumns, in clusters of kClusterRows x kClusterColumns blocks.
template <int kRows, int kColumns, int kClusterRows, int kClusterColumns>
struct TileOrder {
  static constexpr int kCluster = kClusterRows * kClusterColumns;
  // Tiles that run together come from a band of so many, to share L2.
  static constexpr u32 kBand = 2048 / (kRows * kClusterRows);

  __device__ static int row_in_cluster() { return blockIdx.x % kClusterRows; }
  __device__ static int column_in_cluster() { return blockIdx.x / kClusterRows % kClusterColumns; }

  // Calls visit(first_row, first_column, split) for each of this block's tiles.
  template <class Visit>
  __device__ static void for_each(const Gemm& gemm, Visit visit) {
    const u32 rows = ceil_div(gemm.rows, kRows * kClusterRows);
    const u32 columns = ceil_div(gemm.columns, kColumns * kClusterColumns);
#pragma unroll 1
    for (u32 i = blockIdx.x / kCluster; i < rows * columns * gemm.splits; i += gridDim.x / kCluster) {
      const u32 tile = i / gemm.splits, band_row = tile / (kBand * columns) * kBand;
      const u32 in_band = tile - band_row * columns, height = min(kBand, rows - band_row);
      visit(((band_row + in_band % height) * kClusterRows + row_in_cluster()) * kRows,
            (in_band / height * kClusterColumns + column_in_cluster()) * kColumns, i % gemm.splits);
    }
  }
};

}  // namespace kernel_routes
