// Reads the lossless 12-bit format. formats/packed.py writes it and docs/formats.md describes it.
#pragma once

#include "elements.cuh"
#include "stored.cuh"

namespace kernel_routes {

constexpr int kPackedPlanes = 3;

struct alignas(16) Patches {
  const Words* data;
  u32 capacity;
};

// In layout 1 the patches have outgrown the buffer, and the header says where they are now. Its first word
// is then made from its own address, so that neither a copy of it nor garbage is followed.
__device__ inline bool has_moved_patches(const StoredMatrix& weight, const StoredHeader& header) {
  return header.version == 1 && header.is_current == (u32(u64(weight.header) / sizeof(Words)) | 1);
}

__device__ inline bool is_usable(const StoredMatrix& weight, const StoredHeader& header) {
  return header.is_usable() && (header.version == 0 || has_moved_patches(weight, header));
}

__device__ inline Patches patches_of(const StoredMatrix& weight) {
  const Patches moved = *weight.at<Patches>(sizeof(StoredHeader));
  const Patches own{weight.at<Words>(weight.patch_start), u32((weight.bytes - weight.patch_start) / sizeof(Words))};
  return has_moved_patches(weight, *weight.header) ? moved : own;
}

// One lane's 32 weights of a tile. FP16 weights are stored as the BF16 values that they were cast from.
struct PackedTile {
  Words low_bytes[2];
  Words codes;
  Words patch;

  // Those of a step's first or last four weights. Without kPatched, the patch is taken to be zero.
  template <bool kPatched = true>
  __device__ u32 high_bytes(int step, int half, u32 base) const {
    constexpr u32 kCodeMask = 0x87878787;
    const u32 high = (rotate_left(codes[step], 4 * half) & kCodeMask) + base * 0x01010101;
    return kPatched ? high ^ (rotate_left(patch[step], 4 * half) & ~kCodeMask) : high;
  }

  template <class Element>
  __device__ Words interleave(int step, const u32 (&high)[2]) const {
    Words out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 low = low_bytes[step / 2][step % 2 * 2 + half];
      out[2 * half] = Element::from_bf16_pair(__byte_perm(low, high[half], 0x5140));
      out[2 * half + 1] = Element::from_bf16_pair(__byte_perm(low, high[half], 0x7362));
    }
    return out;
  }

  template <class Element>
  __device__ Words decode(int step, u32 base) const {
    return interleave<Element>(step, {high_bytes(step, 0, base), high_bytes(step, 1, base)});
  }
};

// A weight reader, as core.cuh describes. Each lane fetches and decodes its own weights.
template <class Element>
class PackedReader {
  static constexpr int kPlanes = kPackedPlanes;
  static constexpr int kTileWords = kPlanes * kLanes;

 public:
  static constexpr bool kConstant = true;
  static constexpr int kSlotBytes = (kPlanes + 1) * kLanes * sizeof(Words);
  using Tile = PackedTile;

  PackedReader() = default;
  __device__ PackedReader(const StoredMatrix& weight, int row_tile, Range tiles)
      : weight_(&weight), tiles_(tiles.end - tiles.begin) {
    const u32 first_tile = weight.tile_at(row_tile, tiles.begin);
    next_ = weight.tiles() + u64(first_tile) * kTileWords + lane_id();
    index_ = weight.index() + first_tile;
    header_ = *weight.header;
    load_index(0);
  }

  __device__ bool is_usable() const { return kernel_routes::is_usable(*weight_, header_); }

  __device__ void fetch(char* slot) {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane)
      ptx::copy_async(mine(slot) + plane * kLanes, next_ + plane * kLanes);
    next_ += kTileWords;
  }

  // Most tiles have no escape, and cost one vote here. Dense escapes cost no more than one does.
  __device__ void fetch_patches(char* slot, int tile) {
    const int holder = tile & (kLanes - 1);
    const u32 has_patches = __ballot_sync(kAllLanes, entry_.lanes != 0) & bit_of(tile);
    patched_ = (patched_ & ~bit_of(tile)) | has_patches;
    if (!has_patches && holder != kLanes - 1) return;

    const u32 lanes = __shfl_sync(kAllLanes, entry_.lanes, holder);
    const u32 patch = __shfl_sync(kAllLanes, entry_.first, holder) + __popc(lanes & (bit_of(lane_id()) - 1));
    const Patches patches = patches_of(*weight_);  // This is read again from L1, which spares the registers.
    // The bound keeps a buffer that sleep mode has wiped from becoming a wild read.
    const bool exists = (lanes & bit_of(lane_id())) && patch < patches.capacity;
    ptx::copy_async(mine(slot) + kPlanes * kLanes, patches.data + (exists ? patch : 0), exists);
    if (holder == kLanes - 1) load_index(tile + 1);
  }

  __device__ Tile read(const char* slot, int tile) const {
    const Words* planes = reinterpret_cast<const Words*>(slot) + operand_lane();
    Tile out{{planes[0], planes[kLanes]}, planes[2 * kLanes], {}};
    if (patched_ & bit_of(tile)) out.patch = planes[kPlanes * kLanes];
    return out;
  }

  __device__ Words decode(const Tile& tile, int step) const { return tile.template decode<Element>(step, header_.base); }

 private:
  __device__ static u32 bit_of(int i) { return 1u << (i & 31); }
  __device__ static Words* mine(char* slot) { return reinterpret_cast<Words*>(slot) + lane_id(); }

  // One coalesced load holds the index of the next 32 tiles, an entry in each lane.
  __device__ void load_index(int tile) {
    entry_ = tile + lane_id() < tiles_ ? index_[tile + lane_id()] : PatchIndex{};
  }

  const Words* next_;
  const PatchIndex* index_;
  const StoredMatrix* weight_;
  int tiles_;
  StoredHeader header_;
  PatchIndex entry_;
  u32 patched_ = 0;  // Which tiles in flight have patches.
};

}  // namespace kernel_routes
