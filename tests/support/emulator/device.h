// Just enough of CUDA to run a kernel on the CPU: one fibre per thread, one block at a time.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#define __CUDA_ARCH__ 800
#define __cluster_dims__(...)
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using std::max;
using std::min;

struct Index {
  unsigned x, y;
};
inline Index threadIdx, blockIdx, gridDim;

namespace emulator {

struct Barrier {
  int arrived = 0;
  int generation = 0;
};

// A context only starts a fibre. Switching with it would cost a system call each time.
inline std::vector<ucontext_t> fibres;
inline jmp_buf scheduler, paused[1024];
inline Barrier block_barrier, warp_barriers[32];
inline std::vector<char> shared;
inline std::function<void()> body;
inline int running;

// What each fibre waits for, so that the scheduler need not switch to it to find out.
struct Watch {
  const int* word;
  int value;
};
inline Watch watches[1024];

inline void wait_for_change(const int& word, int value) {
  watches[threadIdx.x] = {&word, value};
  while (word == value)
    if (!_setjmp(paused[threadIdx.x])) _longjmp(scheduler, 1);
  watches[threadIdx.x] = {};
}

inline void arrive(Barrier& barrier, int threads) {
  const int generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, generation + 1};
  wait_for_change(barrier.generation, generation);
}

[[gnu::noinline]] inline void run_fibre(int i, bool has_started) {
  if (_setjmp(scheduler)) return;
  if (has_started) _longjmp(paused[i], 1);
  setcontext(&fibres[i]);
}

inline void run_block(int threads, int shared_bytes) {
  constexpr int kStackBytes = 1 << 16;
  // Each kernel has its own and is never unloaded, so only the pages that it touches may take memory.
  alignas(64) static char stacks[1024 * kStackBytes];
  shared.assign(shared_bytes, char(0xff));  // NaNs, to expose reads of what was never written.
  fibres.resize(threads);
  std::vector<bool> finished(threads);
  for (int i = 0; i < threads; ++i) {
    getcontext(&fibres[i]);
    fibres[i].uc_stack = {&stacks[i * kStackBytes], 0, kStackBytes};
    makecontext(&fibres[i], [] { body(), --running, _longjmp(scheduler, 1); }, 0);
  }
  running = threads;
  for (bool have_started = false; running; have_started = true)
    for (int i = 0; i < threads; ++i) {
      if (watches[i].word && *watches[i].word == watches[i].value) continue;
      if (finished[i]) continue;
      const int before = running;
      threadIdx = {unsigned(i), 0};
      run_fibre(i, have_started);
      finished[i] = running < before;
    }
}

// Returns every lane's value.
template <class T>
std::vector<T> across_warp(const T& mine) {
  static T slots[1024];
  const int warp = threadIdx.x / 32;
  slots[threadIdx.x] = mine;
  arrive(warp_barriers[warp], 32);
  std::vector<T> all(slots + 32 * warp, slots + 32 * warp + 32);
  arrive(warp_barriers[warp], 32);
  return all;
}

}  // namespace emulator

inline void __syncthreads() { emulator::arrive(emulator::block_barrier, emulator::fibres.size()); }
inline void __syncwarp() { emulator::arrive(emulator::warp_barriers[threadIdx.x / 32], 32); }
inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return emulator::across_warp(value)[lane]; }

template <class T>
  requires std::is_same_v<T, float> || std::is_same_v<T, unsigned long long>
T __shfl_sync(unsigned, T value, int lane) { return emulator::across_warp(value)[lane % 32]; }

inline float __shfl_xor_sync(unsigned mask, float value, int flipped) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flipped);
}

inline unsigned __shfl_up_sync(unsigned mask, unsigned value, int distance) {
  return __shfl_sync(mask, value, max(int(threadIdx.x % 32) - distance, 0));
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = emulator::across_warp(unsigned(vote) << threadIdx.x % 32);
  return std::accumulate(votes.begin(), votes.end(), 0u);
}

inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const auto values = emulator::across_warp(value);
  return std::accumulate(values.begin(), values.end(), 0u);
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) { return std::ranges::max(emulator::across_warp(value)); }

inline bool __syncthreads_or(bool vote) {
  static bool any;
  any = false;
  __syncthreads();
  any |= vote;
  __syncthreads();
  return any;
}

inline void __threadfence() {}
inline unsigned atomicInc(unsigned* counter, unsigned top) { return std::exchange(*counter, *counter >= top ? 0 : *counter + 1); }
inline unsigned atomicAdd(unsigned* counter, unsigned value) { return std::exchange(*counter, *counter + value); }
inline unsigned long long atomicAdd(unsigned long long* counter, unsigned long long value) { return std::exchange(*counter, *counter + value); }
template <class T> T atomicOr(T* word, T value) { return std::exchange(*word, *word | value); }
template <class T> T atomicMin(T* word, T value) { return std::exchange(*word, min(*word, value)); }
template <class T> T atomicMax(T* word, T value) { return std::exchange(*word, max(*word, value)); }
template <class T> T atomicExch(T* word, T value) { return std::exchange(*word, value); }
template <class T> T atomicCAS(T* word, T expected, T value) { return std::exchange(*word, *word == expected ? value : *word); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }

inline unsigned __funnelshift_l(unsigned low, unsigned high, int shift) {
  return ((unsigned long long)high << 32 | low) << shift >> 32;
}

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)b << 32 | a;
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) out |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return out;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
