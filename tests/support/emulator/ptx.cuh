// csrc/ptx.cuh for the CPU. Copies land as late as the hardware may let them.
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

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}

inline Words load_matrices(const void* shared) {
  const auto rows = emulator::across_warp(*static_cast<const Words*>(shared));
  Words out;
  for (int i = 0; i < 4; ++i) out[i] = rows[8 * i + lane_id() / 4][lane_id() % 4];
  return out;
}

inline float widen(u32 pair, int which) { return __uint_as_float(pair >> 16 * which << 16); }

inline void mma(float (&sum)[4], const Words& a, u32 b0, u32 b1) {
  const auto all_a = emulator::across_warp(a), all_b = emulator::across_warp(Words{{b0, b1}});
  for (int i = 0; i < 4; ++i) {
    const int row = lane_id() / 4, column = 2 * (lane_id() % 4) + i % 2;
    double total = sum[i];
    for (int k = 0; k < 16; ++k)
      total += double(widen(all_a[4 * row + k % 8 / 2][i / 2 + k / 8 * 2], k % 2)) *
               widen(all_b[4 * column + k % 8 / 2][k / 8], k % 2);
    sum[i] = total;
  }
}

inline u16 round_to_bf16(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace kernel_routes::ptx
