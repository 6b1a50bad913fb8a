// How a warp of core.cuh reads one expert's rows of a weight.
#pragma once

#include "core.cuh"
#include "expert_gemm.cuh"
#include "reader.cuh"

namespace kernel_routes {

template <class Weight>
struct RowsFrom {
  const Weight& weight;
  int first_row;
};

template <class Reader>
struct OffsetReader : Reader {
  OffsetReader() = default;
  template <class Weight>
  __device__ OffsetReader(const RowsFrom<Weight>& rows, int row_tile, Range tiles)
      : Reader(rows.weight, rows.first_row / kTileRows + row_tile, tiles) {}
};

// Says whether the weight was usable.
template <class Block>
__device__ __forceinline__ bool accumulate_from(int first_row, Block& block, const ExpertGemm& gemm) {
#if FORMAT
  return block.template accumulate<OffsetReader<StoredReader<Element>>>(RowsFrom<StoredMatrix>{gemm.stored, first_row});
#else
  return block.template accumulate<OffsetReader<PlainReader<true>>>(RowsFrom<Matrix>{gemm.plain, first_row});
#endif
}

}  // namespace kernel_routes
