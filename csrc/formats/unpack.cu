// Writes rows of a stored weight out as an ordinary matrix. kernels/formats/unpack.py sets the macros.
#include "boxes.cuh"
#include "elements.cuh"
#include "reader.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;
using Reader = StoredReader<Element>;
constexpr int kSlotBytes = kTileRows * kLineBytes;

// A warp takes TILES tiles of one row of tiles. Each leaves through the slot that it came in by.
static_assert(Reader::kSlotBytes <= kSlotBytes && WARPS * TILES * kSlotBytes == SHARED_BYTES);

struct Arguments {
  StoredMatrix weight;
  u16* out;  // Dense rows of whole tiles.
  int first_row_tile;
};

extern "C" __global__ void __launch_bounds__(WARPS * kLanes) unpack(const __grid_constant__ Arguments arguments) {
  const StoredMatrix& weight = arguments.weight;
  const int first = (blockIdx.y * WARPS + warp_id()) * TILES, count = min(TILES, weight.column_tiles - first);
  if (count <= 0) return;
  char* slots = ptx::shared_memory() + warp_id() * TILES * kSlotBytes;
  Reader reader(weight, arguments.first_row_tile + blockIdx.x, {first, first + count});
  for (int tile = 0; tile < count; ++tile) reader.fetch(slots + tile * kSlotBytes);
  for (int tile = 0; tile < count; ++tile) reader.fetch_patches(slots + tile * kSlotBytes, tile);
  ptx::commit_copies();
  ptx::wait_for_previous_kernel();
  ptx::wait_for_copies<0>();
  __syncwarp();

  const i64 stride = i64(weight.column_tiles) * kTileColumns;
#pragma unroll 1
  for (int tile = 0; tile < count; ++tile) {
    char* slot = slots + tile * kSlotBytes;
    const Reader::Tile packed = reader.read(slot, tile);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      const Words operand = reader.decode(packed, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32* chunk = reinterpret_cast<u32*>(slot + swizzled(i % 2 * 8 + operand_lane() / 4, 2 * step + i / 2));
        chunk[operand_lane() % 4] = reader.is_usable() ? operand[i] : 0x7fff7fff;
      }
    }
    __syncwarp();
#pragma unroll
    for (int line = lane_id() / kLineChunks; line < kTileRows; line += kLanes / kLineChunks) {
      u16* row = arguments.out + (blockIdx.x * kTileRows + line) * stride + (first + tile) * kTileColumns;
      reinterpret_cast<Words*>(row)[lane_id() % kLineChunks] =
          *reinterpret_cast<Words*>(slot + swizzled(line, lane_id() % kLineChunks));
    }
  }
}
