// Packs keys and values into their slots. A slot is built in shared memory, by a thread for each 8 values.
#include "kv_pool.cuh"
#include "ptx.cuh"

using namespace kernel_routes;

struct Heads {
  const u16* data;
  i64 token_stride;
  i64 head_stride;
};

struct Arguments {
  PagedCache cache;
  OverflowPool* pool;
  Heads keys;
  Heads values;
  const i64* slot_mapping;
  i64 padding_slot;
  int tokens;
};

constexpr int kSlotThreads = kHeadSize / 4;
constexpr int kHalfThreads = kSlotThreads / 2;  // For the key, or for the value.
constexpr int kBasesPerThread = 128 / kHalfThreads;

struct alignas(16) Workspace {
  u32 slot[kSlotBytes / 4];
  u32 histograms[2][128 + kWindowSize];
  u32 best_windows[2];  // A count above kMaxBase - base, so that the lowest base wins a tie.
  u32 escape_count;
  u32 escapes[kMaxEscapes];
  u32 pool_entry;
};
static_assert(sizeof(Workspace) * (THREADS / kSlotThreads) <= SHARED_BYTES);

// The base whose window covers the most values. One that ended at the largest value would lose them all to an outlier.
__device__ void propose_base(const u32* histogram, int first_base, u32* best_window) {
  u32 count = 0;
  for (int i = 0; i < kWindowSize; ++i) count += histogram[first_base + i];
  u32 best = 0;
#pragma unroll
  for (int i = 0; i < kBasesPerThread; ++i) {
    const int base = first_base + i;
    if (base <= kMaxBase) best = max(best, count << 8 | (kMaxBase - base));
    count += histogram[base + kWindowSize] - histogram[base];
  }
  atomicMax(best_window, best);
}

__device__ u32 chosen_base(const Workspace& workspace, bool of_value) {
  return kMaxBase - (workspace.best_windows[of_value] & 0xff);
}

__device__ void list_escapes(Workspace& workspace, int word, u32 patches) {
  for (int nibble = 0; nibble < 8; ++nibble) {
    const u32 patch = patches >> 4 * nibble & 15;
    if (patch == 0) continue;
    const u32 place = atomicAdd(&workspace.escape_count, 1u);
    if (place < kMaxEscapes) workspace.escapes[place] = Escape::of(8 * word + nibble, patch).bits;
  }
}

__device__ void write_header(Workspace& workspace) {
  u32* header = workspace.slot + kHeaderOffset / 4;
  header[0] = chosen_base(workspace, false) | chosen_base(workspace, true) << 8;
  if (workspace.escape_count > kMaxEscapes) {
    header[0] |= SlotHeader::kOverflowBit;
    header[1] = workspace.pool_entry;
    return;
  }
  // In ascending order, so that the bytes do not depend on which thread came first.
#pragma unroll 1
  for (u32 i = 0; i < workspace.escape_count; ++i) {
    int place = 1;
#pragma unroll 1
    for (u32 j = 0; j < workspace.escape_count; ++j) place += workspace.escapes[j] < workspace.escapes[i];
    header[place / 2] |= workspace.escapes[i] << place % 2 * 16;
  }
}

// Null for padding.
__device__ char* find_slot(const Arguments& arguments, int token, int head) {
  if (token >= arguments.tokens) return nullptr;
  const PagedCache& cache = arguments.cache;
  const i64 number = arguments.slot_mapping[token];
  if (number == arguments.padding_slot || u64(number) >= u64(cache.pages) * cache.page_size) return nullptr;
  return cache.slot(u32(number) / cache.page_size, head, u32(number) % cache.page_size);
}

extern "C" __global__ void __launch_bounds__(THREADS) kv_write(const __grid_constant__ Arguments arguments) {
  const int thread = threadIdx.x % kSlotThreads;
  const int slot_in_block = threadIdx.x / kSlotThreads;
  const u32 index = blockIdx.x * (THREADS / kSlotThreads) + slot_in_block;
  const int token = index / arguments.cache.heads;
  const int head = index % arguments.cache.heads;
  const bool is_value = thread >= kHalfThreads;
  Workspace& workspace = reinterpret_cast<Workspace*>(ptx::shared_memory())[slot_in_block];
  for (int i = thread; i < sizeof(Workspace) / 16; i += kSlotThreads) reinterpret_cast<Words*>(&workspace)[i] = {};
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  // This thread's values are those of one word of nibbles: a pair from each 8 of 32.
  u32 pairs[4] = {};
  if (token < arguments.tokens) {
    const Heads& source = is_value ? arguments.values : arguments.keys;
    const u16* row = source.data + token * source.token_stride + head * source.head_stride;
    const int first_pair = thread % kHalfThreads / 4 * 16 + thread % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = reinterpret_cast<const u32*>(row)[first_pair + 4 * i];
  }
  char* slot = find_slot(arguments, token, head);
  const bool is_leader = slot && thread == 0;
  const SlotHeader old_header = is_leader ? SlotHeader::of(slot) : SlotHeader{};
  __syncthreads();

  u32* histogram = workspace.histograms[is_value];
#pragma unroll
  for (int i = 0; i < 8; ++i) atomicAdd(histogram + (pairs[i / 2] >> (8 + i % 2 * 16) & 0x7f), 1u);
  __syncthreads();
  propose_base(histogram, thread % kHalfThreads * kBasesPerThread, workspace.best_windows + is_value);
  __syncthreads();

  const u32 bases = chosen_base(workspace, is_value) * kEachByte;
  u32 nibbles = 0;
  u32 patches = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 low = __byte_perm(pairs[2 * half], pairs[2 * half + 1], 0x6240);
    const u32 high = __byte_perm(pairs[2 * half], pairs[2 * half + 1], 0x7351);
    const u32 offsets = ((high | 0x80 * kEachByte) - bases) & 7 * kEachByte;  // The set bits stop any borrow.
    const u32 signs = high >> 4 & 8 * kEachByte;
    nibbles |= (signs | offsets) << 4 * half;
    patches |= (((bases + offsets) ^ high) >> 3 & 15 * kEachByte) << 4 * half;
    workspace.slot[thread / 4 * 8 + 4 * half + thread % 4] = low;
  }
  workspace.slot[kNibblesOffset / 4 + thread] = nibbles;
  if (patches) list_escapes(workspace, thread, patches);
  __syncthreads();

  const bool overflows = workspace.escape_count > kMaxEscapes;
  if (is_leader) {
    if (old_header.has_overflowed()) arguments.pool->release(old_header.pool_entry(), slot);
    if (overflows) workspace.pool_entry = arguments.pool->allocate(slot);
    write_header(workspace);
  }
  __syncthreads();

  if (!slot) return;
  const bool is_lost = overflows && workspace.pool_entry == OverflowPool::kNoEntry;
  if (overflows && !is_lost) reinterpret_cast<u32*>(arguments.pool->patches_of(workspace.pool_entry))[thread] = patches;
  if (16 * thread < kSlotBytes) {
    const Words chunk = is_lost ? lost_slot_chunk(16 * thread) : reinterpret_cast<const Words*>(workspace.slot)[thread];
    reinterpret_cast<Words*>(slot)[thread] = chunk;
  }
}
