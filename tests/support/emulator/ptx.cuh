// csrc/common/ptx.cuh for the CPU. Copies land as late as the hardware may let them.
#pragma once

#include <cstdlib>
#include <deque>

#include "types.cuh"

namespace kernel_routes::ptx {

struct Copy {
  void* shared;
  Words bytes;
};
inline std::vector<Copy> uncommitted[1024];
inline std::deque<std::vector<Copy>> in_flight[1024];

inline char* shared_memory() { return emulator::shared.data(); }

inline void copy_async(void* shared, const void* global, bool exists = true) {
  if ((u64(shared) | u64(global)) % 16) std::abort();
  Copy copy{shared, {}};
  if (exists) std::memcpy(&copy.bytes, global, 16);
  if (kVariant < 80) return void(std::memcpy(shared, &copy.bytes, 16));
  std::memset(shared, 0xff, 16);
  uncommitted[threadIdx.x].push_back(copy);
}

inline void commit_copies() {
  in_flight[threadIdx.x].push_back(uncommitted[threadIdx.x]);
  uncommitted[threadIdx.x].clear();
}

template <int kPendingGroups>
void wait_for_copies() {
  for (auto& groups = in_flight[threadIdx.x]; groups.size() > kPendingGroups; groups.pop_front())
    for (const Copy& copy : groups.front()) std::memcpy(copy.shared, &copy.bytes, 16);
}

class Barrier {
 public:
  void init(int arrivals) {
    expected_ = arrivals;
    arrived_ = 0;
    parity_ = 0;
  }

  void arrive() {
    if (++arrived_ < expected_) return;
    arrived_ = 0;
    parity_ ^= 1;
  }

  // The bulk copies must have been started by now. They land here.
  void arrive_and_expect(int bytes) {
    if (bytes != 16 * bulk_copies[this].size()) std::abort();
    for (const Copy& copy : bulk_copies[this]) std::memcpy(copy.shared, &copy.bytes, 16);
    bulk_copies.erase(this);
    arrive();
  }

  void wait(int parity) { emulator::wait_for_change(parity_, parity); }

  static inline std::map<Barrier*, std::vector<Copy>> bulk_copies;

 private:
  u16 expected_;
  u16 arrived_;
  int parity_;
};

inline void load_bytes(void* shared, const void* global, int bytes, Barrier& landed) {
  if ((u64(shared) | u64(global) | bytes) % 16) std::abort();
  std::memset(shared, 0xff, bytes);
  for (int i = 0; i < bytes / 16; ++i)
    Barrier::bulk_copies[&landed].push_back({static_cast<Words*>(shared) + i, static_cast<const Words*>(global)[i]});
}

inline void prefetch_bytes_to_l2(const void*, int) {}
inline void publish_to_copy_engine() {}
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch_to_l2(const void*) {}
inline Words load_from_l2(const void* global) { return *static_cast<const Words*>(global); }
inline int load_word_if(bool exists, const void* global, int otherwise) { return exists ? *static_cast<const int*>(global) : otherwise; }
inline int load_byte_if(bool exists, const void* global) { return exists ? *static_cast<const unsigned char*>(global) : 0; }
inline void pin(u32&) {}
inline void keep_on_stack(void*) {}

// Blocks run in turn, so only the last of a cluster can receive, in memory that outlives the others.
template <bool kPublish>
void arrive_at_cluster() {}
inline void wait_for_cluster() { __syncthreads(); }
inline void share_with_cluster() { __syncthreads(); }
template <class Word>
Word read_in_block(const Word*, int);  // Top-k is emulated without clusters.
inline void* in_block(void* shared, int) {
  static std::vector<char> memory(1 << 18, char(0xff));
  return memory.data() + (static_cast<char*>(shared) - shared_memory());
}

template <bool kTransposed = false>
Words load_matrices(const void* shared) {
  const auto rows = emulator::across_warp(*static_cast<const Words*>(shared));
  Words out;
  const auto value = [&](int line) { return u16(rows[line][lane_id() / 8] >> lane_id() / 4 % 2 * 16); };
  for (int i = 0; i < 4; ++i) {
    const int pair = 8 * i + lane_id() % 4 * 2;
    out[i] = kTransposed ? value(pair) | value(pair + 1) << 16 : rows[8 * i + lane_id() / 4][lane_id() % 4];
  }
  return out;
}

inline float widen_fp16(u16 bits) {
  const u32 sign = bits >> 15 << 31, rest = (bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? __uint_as_float(sign | 0x7f800000 | rest) : __uint_as_float(sign | rest) * 0x1p112f;
}

inline u16 round_to_fp16(float value) {
  if (value != value) return 0x7fff;
  const float size = min(std::fabs(value), 65536.0f);
  const int exponent = max(std::ilogb(size), -14);
  return std::signbit(value) << 15 | ((exponent + 14 << 10) + std::lrint(std::ldexp(size, 10 - exponent)));
}

inline u32 round_to_fp16_pair(float first, float second) { return round_to_fp16(first) | round_to_fp16(second) << 16; }

inline float power_of_two(float value) { return std::exp2(value); }
inline float reciprocal(float value) { return 1 / value; }

inline u16 round_to_bf16(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 round_to_bf16_pair(float first, float second) { return round_to_bf16(first) | round_to_bf16(second) << 16; }

template <bool kFp16>
double widen(u32 pair, int which) {
  const u16 bits = pair >> 16 * which;
  return kFp16 ? widen_fp16(bits) : __uint_as_float(bits << 16);
}

inline u32 multiply_bf16_pairs(u32 a, u32 b) {
  const auto product = [&](int which) { return round_to_bf16(widen<false>(a, which) * widen<false>(b, which)); };
  return product(0) | product(1) << 16;
}

template <bool kFp16>
void mma_16x8x16(float (&sum)[4], const Words& a, u32 b0, u32 b1) {
  const auto all_a = emulator::across_warp(a), all_b = emulator::across_warp(Words{{b0, b1}});
  for (int i = 0; i < 4; ++i) {
    const int row = lane_id() / 4, column = 2 * (lane_id() % 4) + i % 2;
    double total = sum[i];
    for (int k = 0; k < 16; ++k)
      total += widen<kFp16>(all_a[4 * row + k % 8 / 2][i / 2 + k / 8 * 2], k % 2) *
               widen<kFp16>(all_b[4 * column + k % 8 / 2][k / 8], k % 2);
    sum[i] = total;
  }
}

inline void mma_16x8x8(float (&sum)[4], u32 a0, u32 a1, u32 b) { mma_16x8x16<true>(sum, {{a0, a1}}, b, 0); }

inline void mma_8x8x4(float (&sum)[8], u32 a0, u32 a1, u32 b0, u32 b1) {
  const auto all = emulator::across_warp(Words{{a0, a1, b0, b1}});
  const int lane = lane_id();
  const auto holder = [&](int line) { return all[(lane & 12) + line % 4 + line / 4 * 16]; };
  for (int i = 0; i < 8; ++i) {
    const int row = (lane & 1) + (i & 2) + lane / 16 * 4, column = (i & 4) + (lane & 2) + (i & 1);
    double total = sum[i];
    for (int k = 0; k < 4; ++k)
      total += widen<true>(holder(row)[k / 2], k % 2) * widen<true>(holder(column)[2 + k / 2], k % 2);
    sum[i] = total;
  }
}

}  // namespace kernel_routes::ptx
