// Unpacks the last tokens of each sequence into dense keys and values, end to end. A thread writes 8 values.
#include "kv_pool.cuh"
#include "ptx.cuh"

using namespace kernel_routes;

struct Arguments {
  PagedCache cache;
  const char* plain_values;  // Of a plain cache, whose keys are in `cache`. They have the same strides.
  const OverflowPool* pool;
  const int* block_table;
  const int* lengths;
  const int* key_starts;
  u16* keys;  // [rows, heads, head size]
  u16* values;
  i64 table_stride;
  u32 table_width;
  int sequences;
  int rows;
};

constexpr int kSlotThreads = kHeadSize / 4;
constexpr int kHalfThreads = kSlotThreads / 2;

// The 16 bytes of patches that go with one chunk of nibbles.
__device__ Words load_patches(const OverflowPool& pool, const SlotHeader& header, int chunk) {
  if (header.has_overflowed()) {
    const char* patches = pool.find_patches(header);
    return patches ? reinterpret_cast<const Words*>(patches)[chunk] : Words{};
  }
  Words patches{};
#pragma unroll
  for (int i = 0; i < kMaxEscapes; ++i) {
    const Escape escape = header.escape(i);
    if (!escape.exists()) break;
#pragma unroll
    for (int word = 0; word < 4; ++word) patches[word] |= escape.word() == 4 * chunk + word ? escape.patch_in_word() : 0;
  }
  return patches;
}

__device__ Words decode_values(const OverflowPool& pool, const char* slot, int thread) {
  const SlotHeader header = SlotHeader::of(slot);
  const Words low = reinterpret_cast<const Words*>(slot)[thread / 2];
  const Words nibbles = reinterpret_cast<const Words*>(slot + kNibblesOffset)[thread / 4];
  const Words patches = load_patches(pool, header, thread / 4);
  const u32 bases = header.base(thread >= kHalfThreads) * kEachByte;
  const int shift = thread / 2 % 2 * 4;
  Words out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 high = decode_high_bytes(nibbles[i] >> shift, patches[i] >> shift, bases);
    out[i] = __byte_perm(low[i], high, thread % 2 ? 0x7351 : 0x6240);
  }
  return out;
}

__device__ Words read_values(const Arguments& arguments, const char* slot, int thread) {
  if (PACKED) return decode_values(*arguments.pool, slot, thread);
  if (thread >= kHalfThreads) slot += arguments.plain_values - arguments.cache.data;
  return reinterpret_cast<const Words*>(slot)[thread % kHalfThreads];
}

// Null if the row belongs to no sequence, or its page is outside the table or the cache.
__device__ const char* find_slot(const Arguments& arguments, int row, int head) {
  int sequence = 0;
  for (int end = arguments.sequences; sequence + 1 < end;) {
    const int middle = (sequence + end) / 2;
    if (arguments.key_starts[middle] <= row)
      sequence = middle;
    else
      end = middle;
  }
  const int end_row = arguments.key_starts[sequence + 1];
  if (row < arguments.key_starts[sequence] || row >= end_row) return nullptr;
  const PagedCache& cache = arguments.cache;
  const u32 position = arguments.lengths[sequence] - (end_row - row);
  if (position / cache.page_size >= arguments.table_width) return nullptr;
  const u32 page = arguments.block_table[sequence * arguments.table_stride + position / cache.page_size];
  return page < cache.pages ? cache.slot(page, head, position % cache.page_size) : nullptr;
}

extern "C" __global__ void __launch_bounds__(THREADS) kv_unpack(const __grid_constant__ Arguments arguments) {
  const int thread = threadIdx.x % kSlotThreads;
  const int row = blockIdx.x * (THREADS / kSlotThreads) + threadIdx.x / kSlotThreads;
  const int head = blockIdx.y;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row >= arguments.rows) return;

  const char* slot = find_slot(arguments, row, head);
  const Words values = slot ? read_values(arguments, slot, thread) : Words{};
  u16* out = thread < kHalfThreads ? arguments.keys : arguments.values;
  reinterpret_cast<Words*>(out + (i64(row) * arguments.cache.heads + head) * kHeadSize)[thread % kHalfThreads] = values;
}
