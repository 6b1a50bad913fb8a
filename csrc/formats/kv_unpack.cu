// Unpacks a run of one sequence's tokens into dense keys and values. A thread writes 8 values.
#include "kv_pool.cuh"
#include "ptx.cuh"

using namespace kernel_routes;

struct Arguments {
  PagedCache cache;
  const OverflowPool* pool;
  const int* pages;  // The sequence's row of the block table.
  u16* keys;         // [tokens, heads, head size]
  u16* values;
  int first_token;
  int tokens;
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

extern "C" __global__ void __launch_bounds__(THREADS) kv_unpack(const __grid_constant__ Arguments arguments) {
  const PagedCache& cache = arguments.cache;
  const int thread = threadIdx.x % kSlotThreads;
  const int token = blockIdx.x * (THREADS / kSlotThreads) + threadIdx.x / kSlotThreads;
  const int head = blockIdx.y;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (token >= arguments.tokens) return;

  const u32 position = arguments.first_token + token;
  const u32 page = arguments.pages[position / cache.page_size];
  Words values{};
  if (page < cache.pages) values = decode_values(*arguments.pool, cache.slot(page, head, position % cache.page_size), thread);
  u16* out = thread < kHalfThreads ? arguments.keys : arguments.values;
  reinterpret_cast<Words*>(out + (i64(token) * cache.heads + head) * kHeadSize)[thread % kHalfThreads] = values;
}
