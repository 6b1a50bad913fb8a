// The packed KV cache. A slot holds one token's key and value for one head, and decodes alone:
//
//   2 * HEAD_SIZE bytes   each value's low byte: the key's, then the value's
//       HEAD_SIZE bytes   a nibble for each value: its sign, and a 3-bit offset
//              16 bytes   the header: a base each for the key and the value, and seven escapes
//
// The 7 bits below a value's sign are (base + offset) ^ (patch << 3). Most patches are zero, and an escape lists
// one that is not. A slot that has more than seven keeps all its patches in the overflow pool, laid out as its nibbles are.
//
// Of each 16 values, number i has byte 2 * (i % 8) + i / 8, so that ldmatrix deals them out in mma's order.
// 16 bytes of nibbles cover 32 values, with the first 16 in the low halves. formats/kv_cache.py agrees.
#pragma once

#include "types.cuh"

namespace kernel_routes {

constexpr int kHeadSize = HEAD_SIZE;
constexpr int kNibblesOffset = 2 * kHeadSize;
constexpr int kHeaderOffset = 3 * kHeadSize;
constexpr int kSlotBytes = kHeaderOffset + 16;
constexpr int kPatchBytes = kHeadSize;
constexpr int kMaxEscapes = 7;
constexpr int kWindowSize = 8;  // How many offsets there are.
constexpr int kMaxBase = 128 - kWindowSize;
constexpr u32 kEachByte = 0x01010101;

// The number of a nibble in the slot, above that value's patch. Zero is no escape.
struct Escape {
  u32 bits;

  __device__ static Escape of(int nibble, u32 patch) { return {nibble << 4 | patch}; }
  __device__ bool exists() const { return bits != 0; }
  // The remainder keeps stale bytes from pointing outside the slot.
  __device__ int word() const { return (bits >> 7) % (kPatchBytes / 4); }
  __device__ u32 patch_in_word() const { return (bits & 15) << (bits >> 4 & 7) * 4; }
};

struct SlotHeader {
  static constexpr u32 kOverflowBit = 0x80;  // In the key's base.
  Words words;

  __device__ static SlotHeader of(const char* slot) { return {*reinterpret_cast<const Words*>(slot + kHeaderOffset)}; }
  __device__ u32 base(bool of_value) const { return words[0] >> 8 * of_value & 0x7f; }
  __device__ bool has_overflowed() const { return words[0] & kOverflowBit; }
  // A slot has either a pool entry or escapes.
  __device__ u32 pool_entry() const { return words[1]; }
  __device__ Escape escape(int i) const { return {words[(i + 1) / 2] >> (i + 1) % 2 * 16 & 0xffff}; }
};

// Four values' high bytes. Their nibbles and patches are in the low half of each byte, and the other half is ignored.
__device__ inline u32 decode_high_bytes(u32 nibbles, u32 patches, u32 bases) {
  const u32 exponents = (nibbles & 7 * kEachByte) + bases;
  const u32 signs = nibbles << 4 & 0x80 * kEachByte;
  return (exponents | signs) ^ (patches << 3 & 0x78 * kEachByte);
}

// [pages, heads, page size] slots. Strides are in bytes.
struct PagedCache {
  char* data;
  i64 page_stride;
  i64 head_stride;
  i64 token_stride;
  u32 pages;
  u32 heads;
  u32 page_size;

  __device__ char* slot(u32 page, int head, u32 token) const {
    return data + page * page_stride + head * head_stride + token * token_stride;
  }
};

}  // namespace kernel_routes
