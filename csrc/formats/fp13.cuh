// Reads FP13 weights. formats/fp13.py writes them and docs/formats.md describes them.
#pragma once

#include "elements.cuh"
#include "stored.cuh"

namespace kernel_routes {

// A weight reader, as core.cuh describes. A weight is a byte, a nibble and a bit, cut so that they
// fall into place in the activations' type.
template <class Element>
class Fp13Reader {
  static constexpr int kPlanes = 3;
  static constexpr int kBitPlaneWords = kLanes * sizeof(u32) / sizeof(Words);
  static constexpr int kTileWords = kPlanes * kLanes + kBitPlaneWords;

 public:
  static constexpr bool kConstant = true;
  static constexpr int kSlotBytes = kTileWords * sizeof(Words);
  struct Tile {
    Words bytes[2];
    Words nibbles;
    u32 bits;
  };

  Fp13Reader() = default;
  __device__ Fp13Reader(const StoredMatrix& weight, int row_tile, Range tiles)
      : next_(weight.tiles() + u64(weight.tile_at(row_tile, tiles.begin)) * kTileWords + lane_id()),
        header_(*weight.header) {}

  __device__ bool is_usable() const { return header_.is_usable(); }
  __device__ void fetch_patches(char*, int) {}

  __device__ void fetch(char* slot) {
    Words* mine = reinterpret_cast<Words*>(slot) + lane_id();
#pragma unroll
    for (int plane = 0; plane <= kPlanes; ++plane)
      if (plane < kPlanes || lane_id() < kBitPlaneWords) ptx::copy_async(mine + plane * kLanes, next_ + plane * kLanes);
    next_ += kTileWords;
  }

  __device__ Tile read(const char* slot, int) const {
    const Words* planes = reinterpret_cast<const Words*>(slot);
    const int lane = operand_lane();
    return {{planes[lane], planes[kLanes + lane]},
            planes[2 * kLanes + lane],
            reinterpret_cast<const u32*>(planes + kPlanes * kLanes)[lane]};
  }

  __device__ Words decode(const Tile& tile, int step) const {
    Words out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 bytes = tile.bytes[step / 2][step % 2 * 2 + half];
      const u32 rest = (rotate_left(tile.nibbles[step], 4 * half) & kNibbleMask) |
                       (rotate_left(tile.bits, 2 * step + half) & 0x08080808);
      const u32 low = Element::kIsFp16 ? rest : bytes, high = Element::kIsFp16 ? bytes : rest;
      out[2 * half] = rebias(__byte_perm(low, high, 0x5140));
      out[2 * half + 1] = rebias(__byte_perm(low, high, 0x7362));
    }
    return out;
  }

 private:
  static constexpr u32 kNibbleMask = Element::kIsFp16 ? 0xf0f0f0f0 : 0x87878787;

  // An FP16 exponent in a BF16 value's field makes it 2^112 times too small, subnormals included.
  __device__ static u32 rebias(u32 pair) {
    constexpr u16 kScale = 0x7780;
    if constexpr (Element::kIsFp16) return pair;
    if constexpr (kVariant >= 80) return ptx::multiply_bf16_pairs(pair, kScale * 0x10001);
    const float first = Bf16::widen(pair) * Bf16::widen(kScale), second = Bf16::widen(pair >> 16) * Bf16::widen(kScale);
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  }

  const Words* next_;
  StoredHeader header_;
};

}  // namespace kernel_routes
