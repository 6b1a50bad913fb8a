// The order in which a grid's blocks take the tiles of an output.
#pragma once

#include "types.cuh"

namespace kernel_routes {

struct Place {
  int row;
  int column;
};

// Blocks go down each column of a band of kBand rows, so that blocks that run together share both operands in L2.
template <u32 kBand>
__device__ inline Place place_in_bands(u32 block, u32 rows, u32 columns) {
  const u32 first = block / (kBand * columns) * kBand, in_band = block - first * columns, height = min(kBand, rows - first);
  return {int(first + in_band % height), int(in_band / height)};
}

}  // namespace kernel_routes
