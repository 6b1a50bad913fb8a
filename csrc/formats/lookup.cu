// Rows of a packed weight by number, as an embedding needs. A block takes a row. kernels/formats/lookup.py sets the macros.
#include "packed.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

struct Arguments {
  StoredMatrix weight;
  const Choose<WIDE_IDS, i64, int>* ids;
  u32* out;  // Dense rows of an even length.
  int rows, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) lookup(const __grid_constant__ Arguments a) {
  ptx::wait_for_previous_kernel();
  const StoredHeader header = *a.weight.header;
  const Patches patches = patches_of(a.weight);
  const i64 id = a.ids[blockIdx.x];
  const bool exists = 0 <= id && id < a.rows && is_usable(a.weight, header);
  const int row = exists ? id : 0;
  // Four lanes of each tile hold the row.
  for (int i = threadIdx.x; i < 4 * a.weight.column_tiles; i += THREADS) {
    const u32 tile = a.weight.tile_at(row / kTileRows, i / 4), lane = row % 8 * 4 + i % 4;
    const Words* planes = a.weight.tiles() + u64(tile) * kPackedPlanes * kLanes + lane;
    PackedTile packed{{planes[0], planes[kLanes]}, planes[2 * kLanes], {}};
    const PatchIndex entry = a.weight.index()[tile];
    const u32 patch = entry.first + __popc(entry.lanes & ((1u << lane) - 1));
    if (entry.lanes >> lane & 1 && patch < patches.capacity) packed.patch = patches.data[patch];
#pragma unroll
    for (int part = 0; part < 2 * kTileSteps; ++part) {
      const Words operand = packed.decode<Element>(part / 2, header.base);
      const u32 pair = row & 8 ? operand[part % 2 * 2 + 1] : operand[part % 2 * 2];
      const int column = i / 4 * kTileColumns + 8 * part + i % 4 * 2;
      if (column < a.columns) a.out[(i64(blockIdx.x) * a.columns + column) / 2] = exists ? pair : 0x7fff7fff;
    }
  }
}
