// Writes the packed format, with the bytes of formats/packed.py. A warp takes a tile. kernels/formats/pack.py sets the macros.
#include "packed.cuh"

using namespace kernel_routes;

// Between the last two passes, the host turns each tile's count of patches into the place of its first.
enum Pass { kCount, kWriteTiles, kWritePatches };

struct Arguments {
  const u16* weight;  // Dense: [groups, rows, columns].
  Words* tiles;
  PatchIndex* index;
  Words* patches;
  u32* count;
  u64 base;
  int rows, columns, tile_count;
};

// Two neighbouring values. The padding is finite and no escape.
__device__ u32 load_pair(const Arguments& a, int group, int row, int column) {
  const u16* first = a.weight + (i64(group) * a.rows + row) * a.columns + column;
  const u32 filler = u32(a.base) << 8;
  if (row >= a.rows || column >= a.columns) return filler * 0x10001;
  if constexpr (ALIGNED) return *reinterpret_cast<const u32*>(first);
  return first[0] | (column + 1 < a.columns ? first[1] : filler) << 16;
}

extern "C" __global__ void __launch_bounds__(WARPS * kLanes) pack(const __grid_constant__ Arguments a) {
  ptx::wait_for_previous_kernel();
  const int tile = blockIdx.x * WARPS + warp_id(), lane = lane_id();
  if (tile >= a.tile_count || (PASS == kWritePatches && a.index[tile].lanes == 0)) return;
  const int column_tiles = ceil_div(a.columns, kTileColumns), row_tiles = ceil_div(a.rows, kTileRows);
  const int group = tile / column_tiles / row_tiles, row = tile / column_tiles % row_tiles * kTileRows + lane / 4;
  const u32 bases = u32(a.base) * 0x01010101;

  PackedTile out{};
  u32 escapes = 0;
#pragma unroll
  for (int i = 0; i < 2 * kTileSteps; ++i) {
    const int column = tile % column_tiles * kTileColumns + 8 * i + lane % 4 * 2;
    const u32 upper = load_pair(a, group, row, column), lower = load_pair(a, group, row + 8, column);
    const u32 high = __byte_perm(upper, lower, 0x7531), offsets = (high | 0x80808080) - bases;
    const u32 code = (high & 0x80808080) | (offsets & 0x07070707);
    escapes |= offsets & 0x78787878;
    out.low_bytes[i / 4][i % 4] = __byte_perm(upper, lower, 0x6420);
    out.codes[i / 2] |= rotate_left(code, i % 2 * 28);
    out.patch[i / 2] |= rotate_left((code + bases) ^ high, i % 2 * 28);
  }

  const u32 lanes = __ballot_sync(kAllLanes, escapes != 0);
  if constexpr (PASS == kCount) {
    if (lane == 0 && lanes) atomicAdd(a.count + blockIdx.x % COUNTERS, __popc(lanes));
  } else if constexpr (PASS == kWriteTiles) {
    Words* planes = a.tiles + i64(tile) * kPackedPlanes * kLanes + lane;
    planes[0] = out.low_bytes[0], planes[kLanes] = out.low_bytes[1], planes[2 * kLanes] = out.codes;
    if (lane == 0) a.index[tile] = {lanes, u32(__popc(lanes))};
  } else if (escapes) {
    a.patches[a.index[tile].first + __popc(lanes & ((1u << lane) - 1))] = out.patch;
  }
}
