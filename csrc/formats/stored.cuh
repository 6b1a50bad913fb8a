// A weight in one of the tiled formats, for a kernel that reads format FORMAT up to LAYOUT_VERSION.
#pragma once

#include "types.cuh"

namespace kernel_routes {

constexpr int kHeaderBytes = 128;

struct alignas(16) StoredHeader {
  u32 is_current;  // Zero after an update that did not fit: read the unpacked weight instead.
  u32 base;
  u32 format;  // The first release left this and the version zero.
  u32 version;

#if FORMAT
  __device__ bool is_usable() const { return is_current && (format == FORMAT || format == 0) && version <= LAYOUT_VERSION; }
#endif
};

// The lanes of a tile that hold an escape, and where the first one's patch is.
struct alignas(8) PatchIndex {
  u32 lanes;
  u32 first;
};

// The groups of a weight lie one below the other. Not every format has patches.
struct StoredMatrix {
  const StoredHeader* header;
  i64 bytes, index_start, patch_start;
  int row_tiles;
  int column_tiles;

  __device__ const Words* tiles() const { return at<Words>(kHeaderBytes); }
  __device__ const PatchIndex* index() const { return at<PatchIndex>(index_start); }

  // A block that overhangs the matrix repeats its last rows and stores nothing of them.
  __device__ u32 tile_at(int row, int column) const { return min(row, row_tiles - 1) * column_tiles + column; }

  template <class T>
  __device__ const T* at(i64 byte) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(header) + byte);
  }
};

}  // namespace kernel_routes
