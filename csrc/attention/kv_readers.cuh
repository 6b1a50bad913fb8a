// How paged attention reads a tile of 16 tokens from either kind of cache. A reader has:
//
//   kRowBytes, kPlaneRowBytes   a token's bytes in shared memory: as copied, and as scratch
//   kChunks, source_offset      how many 16-byte chunks a token has, and where in the cache each is
//   clear(token)                what one thread must do for a token while it is copied
//   prepare(token, pool)        and once it has landed. This may start further copies
//   Columns<kValues>            the keys or the values, as operands of the mma
//
// Rows are an odd number of chunks long, which keeps ldmatrix free of bank conflicts.
#pragma once

#include "kv_pool.cuh"
#include "ptx.cuh"

namespace kernel_routes {

constexpr int kTileTokens = 16;

// The mma's wide operands for 32 columns, 16 in each. Its rows are a key's tokens, or a value's columns.
struct Fragments {
  Words half[2];
};

struct PlainReader {
  static constexpr int kChunks = kHeadSize / 4;
  static constexpr int kRowBytes = 16 * (kChunks + 1);
  static constexpr int kPlaneRowBytes = 0;

  const char* tile;
  char* plane;

  __device__ static i64 source_offset(int chunk, i64 values_offset) {
    return chunk < kChunks / 2 ? 16 * chunk : 16 * (chunk - kChunks / 2) + values_offset;
  }

  __device__ void clear(int) const {}
  __device__ void prepare(int, const OverflowPool*) const {}

  template <bool kValues>
  struct Columns {
    const char* row;

    __device__ explicit Columns(const PlainReader& reader) {
      const int matrix = lane_id() / 8;
      const int token = lane_id() % 8 + 8 * (kValues ? matrix / 2 : matrix % 2);
      const int chunk = kValues ? matrix % 2 : matrix / 2;
      row = reader.tile + token * kRowBytes + 16 * chunk + kValues * 2 * kHeadSize;
    }

    __device__ Fragments load(int column) const {
      return {{ptx::load_matrices<kValues>(row + 2 * column), ptx::load_matrices<kValues>(row + 2 * column + 32)}};
    }
  };
};

// A token's row of the plane has all its patches, so that decoding needs no branch. Then come 16 copies of each base.
struct PackedReader {
  static constexpr int kChunks = kSlotBytes / 16;
  static constexpr int kRowBytes = kSlotBytes;
  static constexpr int kPlaneRowBytes = kPatchBytes + 48;

  const char* tile;
  char* plane;

  __device__ static i64 source_offset(int chunk, i64) { return 16 * chunk; }

  __device__ void clear(int token) const {
#pragma unroll
    for (int i = 0; i < kPatchBytes / 16; ++i) reinterpret_cast<Words*>(plane + token * kPlaneRowBytes)[i] = {};
  }

  __device__ void prepare(int token, const OverflowPool* pool) const {
    const SlotHeader header = SlotHeader::of(tile + token * kRowBytes);
    char* row = plane + token * kPlaneRowBytes;
#pragma unroll
    for (int of_value = 0; of_value < 2; ++of_value) {
      const u32 bases = header.base(of_value) * kEachByte;
      reinterpret_cast<Words*>(row + kPatchBytes)[of_value] = {{bases, bases, bases, bases}};
    }
    if (header.has_overflowed()) {
      const char* patches = pool->find_patches(header);
      if (!patches) return;
#pragma unroll
      for (int offset = 0; offset < kPatchBytes; offset += 16) ptx::copy_async(row + offset, patches + offset);
      return;
    }
#pragma unroll
    for (int i = 0; i < kMaxEscapes; ++i) {
      const Escape escape = header.escape(i);
      if (!escape.exists()) break;
      atomicOr(reinterpret_cast<u32*>(row) + escape.word(), escape.patch_in_word());  // It needs no load to wait for.
    }
  }

  template <bool kValues>
  struct Columns {
    const char* low_bytes;
    const char* nibbles_or_patches;
    u32 bases[2];

    __device__ explicit Columns(const PackedReader& reader) {
      const int token = lane_id() % kTileTokens;
      const int half = lane_id() / kTileTokens;
      const char* slot = reader.tile + token * kRowBytes;
      const char* plane_row = reader.plane + token * kPlaneRowBytes;
      low_bytes = slot + kValues * kHeadSize + 16 * half;
      nibbles_or_patches = (half ? plane_row : slot + kNibblesOffset) + kValues * kHeadSize / 2;
      const Words both_bases = ptx::load_matrices<kValues>(plane_row + kPatchBytes + 16 * half);
      bases[0] = both_bases[2 * kValues];
      bases[1] = both_bases[2 * kValues + 1];
    }

    __device__ Fragments load(int column) const {
      const Words low = ptx::load_matrices<kValues>(low_bytes + column);
      const Words rest = ptx::load_matrices<kValues>(nibbles_or_patches + column / 2);
      Fragments out;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int tokens = 0; tokens < 2; ++tokens) {
          const u32 high = decode_high_bytes(rest[tokens] >> 4 * half, rest[2 + tokens] >> 4 * half, bases[tokens]);
          out.half[half][kValues ? 2 * tokens : tokens] = __byte_perm(low[2 * half + tokens], high, 0x6240);
          out.half[half][kValues ? 2 * tokens + 1 : 2 + tokens] = __byte_perm(low[2 * half + tokens], high, 0x7351);
        }
      }
      return out;
    }
  };
};

}  // namespace kernel_routes
