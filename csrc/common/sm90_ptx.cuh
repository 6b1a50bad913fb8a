// The inline PTX that only sm_90a has: bulk tensor copies and wgmma.
#pragma once

#include "ptx.cuh"

namespace kernel_routes::ptx {

// cuda/tensor_map.py fills it in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Orders no memory but a barrier's initialisation.
__device__ inline void sync_cluster() {
  arrive_at_cluster<false>();
  wait_for_cluster();
}

// A barrier for the two warps that give the same number, from 1 to 15.
__device__ inline void sync_warp_pair(int number) { asm volatile("bar.sync %0, 64;" :: "r"(number) : "memory"); }

// The same for kThreads threads.
template <int kThreads>
__device__ inline void sync_threads(int number) { asm volatile("bar.sync %0, %1;" :: "r"(number), "n"(kThreads) : "memory"); }

// Releases and acquires memory, for a flag between blocks. It costs less than __threadfence.
__device__ inline void fence_across_blocks() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// What lies outside the tensor reads as zeros.
__device__ inline void load_box(void* shared, const TensorMap& map, int x, int y, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(landed.address()) : "memory");
}

__device__ inline void load_box_3d(void* shared, const TensorMap& map, int x, int y, int z, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(landed.address()) : "memory");
}

// Multicasts to the same place in each of `blocks`, a bit mask over the cluster.
__device__ inline void load_box(void* shared, const TensorMap& map, int x, int y, Barrier& landed, u16 blocks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(landed.address()), "h"(blocks) : "memory");
}

// Sends four values to the same place in a block of the cluster. That block's own `landed` counts them.
__device__ inline void send_to_block(float4* shared, const float* values, Barrier& landed, int block) {
  asm volatile("{ .reg .b32 place, twin; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 twin, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [place], {%3, %4, %5, %6}, [twin]; }"
               :: "r"(shared_address(shared)), "r"(landed.address()), "r"(block),
                  "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
}

// What lies outside the tensor is dropped.
__device__ inline void store_box(const void* shared, const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               "cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(shared_address(shared)), "r"(x), "r"(y), "r"(z) : "memory");
}

__device__ inline void wait_until_boxes_are_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

template <int kRegisters>
__device__ inline void decrease_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(kRegisters)); }
template <int kRegisters>
__device__ inline void increase_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(kRegisters)); }

// An operand of 128-byte lines with the 128-byte swizzle. If it is transposed, 64 more of its rows
// start every `box_bytes`. Adding n to the result moves it on by 16 n bytes.
__device__ inline u64 describe_operand(const void* shared, int box_bytes) {
  constexpr u64 kEightLines = 1024, kSwizzle128 = 1;
  return (shared_address(shared) & 0x3ffff) >> 4 | u64(box_bytes >> 4) << 16 | kEightLines >> 4 << 32 | kSwizzle128 << 62;
}

// Keeps the compiler from moving any use of the sums across this point.
template <int kCount>
__device__ inline void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i]) :: "memory");
}

__device__ inline void pin(Words& operand) {
  asm volatile("" : "+r"(operand[0]), "+r"(operand[1]), "+r"(operand[2]), "+r"(operand[3]) :: "memory");
}

// An 8 x 8 matrix of 16-bit values, two in each lane.
__device__ inline u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four such matrices, transposed. Lanes 8i to 8i + 7 give the addresses of the i-th's new rows.
__device__ inline void store_transposed(void* shared, const Words& matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(shared)), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3]) : "memory");
}

// These four take 32-bit addresses of shared memory. A constant that is added to one costs no instruction, which counts
// between wgmmas.
__device__ inline void wait_at(u32 barrier, int parity) {
  asm volatile("{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra AGAIN; }"
               :: "r"(barrier), "r"(parity) : "memory");
}

__device__ inline void arrive_at(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory"); }

__device__ inline u32 load_word_at(u32 address) {
  u32 out;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(out) : "r"(address) : "memory");
  return out;
}

// Zeros unless `is_wanted`.
__device__ inline Words load_words_at(u32 address, bool is_wanted = true) {
  Words out{};
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(out[0]), "+r"(out[1]), "+r"(out[2]), "+r"(out[3]) : "r"(address), "r"(u32(is_wanted)) : "memory");
  return out;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPendingGroups>
__device__ inline void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kPendingGroups) : "memory"); }

#define KERNEL_ROUTES_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define KERNEL_ROUTES_16(i) KERNEL_ROUTES_4(i), KERNEL_ROUTES_4(i + 4), KERNEL_ROUTES_4(i + 8), KERNEL_ROUTES_4(i + 12)
#define KERNEL_ROUTES_32(i) KERNEL_ROUTES_16(i), KERNEL_ROUTES_16(i + 16)
#define KERNEL_ROUTES_64(i) KERNEL_ROUTES_32(i), KERNEL_ROUTES_32(i + 32)

// sum (64 x 128) += a (64 x 16) * b (128 x 16).T, by four warps.
template <bool kFp16, bool kTransposedA, bool kTransposedB>
__device__ inline void wgmma_64x128x16(float (&sum)[64], u64 a, u64 b) {
#define KERNEL_ROUTES_WGMMA(type)                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {"               \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                 \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "       \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "       \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"         \
      "}, %64, %65, 1, 1, 1, %66, %67;"                                                        \
      : KERNEL_ROUTES_64(0)                                                                    \
      : "l"(a), "l"(b), "n"(int(kTransposedA)), "n"(int(kTransposedB)))
  if constexpr (kFp16)
    KERNEL_ROUTES_WGMMA("f16");
  else
    KERNEL_ROUTES_WGMMA("bf16");
#undef KERNEL_ROUTES_WGMMA
}

// sum (64 x 2 kSums) += a (64 x 16) * b (2 kSums x 16).T, where each warp holds 16 rows of `a` as for mma.m16n8k16.
// Calling `a` and `b` outputs gives them the first operand numbers, whatever the number of sums.
// Without `accumulate`, the sums are overwritten.
template <bool kFp16, bool kTransposedB = false, int kSums>
__device__ inline void wgmma_from_registers(float (&sum)[kSums], Words& a, u64 b, bool accumulate = true) {
// Each width has four more sums than the one before: F(the first of them, their operand numbers).
#define KERNEL_ROUTES_N8(F)
#define KERNEL_ROUTES_N16(F) KERNEL_ROUTES_N8(F) F(4, 9, 10, 11, 12)
#define KERNEL_ROUTES_N24(F) KERNEL_ROUTES_N16(F) F(8, 13, 14, 15, 16)
#define KERNEL_ROUTES_N32(F) KERNEL_ROUTES_N24(F) F(12, 17, 18, 19, 20)
#define KERNEL_ROUTES_N40(F) KERNEL_ROUTES_N32(F) F(16, 21, 22, 23, 24)
#define KERNEL_ROUTES_N48(F) KERNEL_ROUTES_N40(F) F(20, 25, 26, 27, 28)
#define KERNEL_ROUTES_N56(F) KERNEL_ROUTES_N48(F) F(24, 29, 30, 31, 32)
#define KERNEL_ROUTES_N64(F) KERNEL_ROUTES_N56(F) F(28, 33, 34, 35, 36)
#define KERNEL_ROUTES_N72(F) KERNEL_ROUTES_N64(F) F(32, 37, 38, 39, 40)
#define KERNEL_ROUTES_N80(F) KERNEL_ROUTES_N72(F) F(36, 41, 42, 43, 44)
#define KERNEL_ROUTES_N88(F) KERNEL_ROUTES_N80(F) F(40, 45, 46, 47, 48)
#define KERNEL_ROUTES_N96(F) KERNEL_ROUTES_N88(F) F(44, 49, 50, 51, 52)
#define KERNEL_ROUTES_N104(F) KERNEL_ROUTES_N96(F) F(48, 53, 54, 55, 56)
#define KERNEL_ROUTES_N112(F) KERNEL_ROUTES_N104(F) F(52, 57, 58, 59, 60)
#define KERNEL_ROUTES_N120(F) KERNEL_ROUTES_N112(F) F(56, 61, 62, 63, 64)
#define KERNEL_ROUTES_N128(F) KERNEL_ROUTES_N120(F) F(60, 65, 66, 67, 68)
#define KERNEL_ROUTES_N136(F) KERNEL_ROUTES_N128(F) F(64, 69, 70, 71, 72)
#define KERNEL_ROUTES_N144(F) KERNEL_ROUTES_N136(F) F(68, 73, 74, 75, 76)
#define KERNEL_ROUTES_N152(F) KERNEL_ROUTES_N144(F) F(72, 77, 78, 79, 80)
#define KERNEL_ROUTES_N160(F) KERNEL_ROUTES_N152(F) F(76, 81, 82, 83, 84)
#define KERNEL_ROUTES_N168(F) KERNEL_ROUTES_N160(F) F(80, 85, 86, 87, 88)
#define KERNEL_ROUTES_N176(F) KERNEL_ROUTES_N168(F) F(84, 89, 90, 91, 92)
#define KERNEL_ROUTES_N184(F) KERNEL_ROUTES_N176(F) F(88, 93, 94, 95, 96)
#define KERNEL_ROUTES_N192(F) KERNEL_ROUTES_N184(F) F(92, 97, 98, 99, 100)
#define KERNEL_ROUTES_N200(F) KERNEL_ROUTES_N192(F) F(96, 101, 102, 103, 104)
#define KERNEL_ROUTES_N208(F) KERNEL_ROUTES_N200(F) F(100, 105, 106, 107, 108)
#define KERNEL_ROUTES_N216(F) KERNEL_ROUTES_N208(F) F(104, 109, 110, 111, 112)
#define KERNEL_ROUTES_N224(F) KERNEL_ROUTES_N216(F) F(108, 113, 114, 115, 116)
#define KERNEL_ROUTES_N232(F) KERNEL_ROUTES_N224(F) F(112, 117, 118, 119, 120)
#define KERNEL_ROUTES_N240(F) KERNEL_ROUTES_N232(F) F(116, 121, 122, 123, 124)
#define KERNEL_ROUTES_N248(F) KERNEL_ROUTES_N240(F) F(120, 125, 126, 127, 128)
#define KERNEL_ROUTES_N256(F) KERNEL_ROUTES_N248(F) F(124, 129, 130, 131, 132)
#define KERNEL_ROUTES_NAMES(first, p, q, r, s) ", %" #p ", %" #q ", %" #r ", %" #s
#define KERNEL_ROUTES_SUMS(first, p, q, r, s) , KERNEL_ROUTES_4(first)
#define KERNEL_ROUTES_TYPED(type, width, flag, transposed)                                                         \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #flag ", 0;"                                                 \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type                                 \
               " {%5, %6, %7, %8" KERNEL_ROUTES_N##width(KERNEL_ROUTES_NAMES) "}, "                                \
               "{%0, %1, %2, %3}, %4, add, 1, 1, %" #transposed "; }"                                              \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b),                                          \
                 KERNEL_ROUTES_4(0) KERNEL_ROUTES_N##width(KERNEL_ROUTES_SUMS)                                     \
               : "r"(int(accumulate)), "n"(int(kTransposedB)))
#define KERNEL_ROUTES_WGMMA(width, flag, transposed)                              \
  if constexpr (2 * kSums == width) {                                             \
    if constexpr (kFp16) KERNEL_ROUTES_TYPED("f16", width, flag, transposed);     \
    else KERNEL_ROUTES_TYPED("bf16", width, flag, transposed);                    \
  }
  static_assert(kSums % 4 == 0 && kSums >= 8 && kSums <= 128);
  KERNEL_ROUTES_WGMMA(16, 13, 14) KERNEL_ROUTES_WGMMA(24, 17, 18) KERNEL_ROUTES_WGMMA(32, 21, 22)
  KERNEL_ROUTES_WGMMA(40, 25, 26) KERNEL_ROUTES_WGMMA(48, 29, 30) KERNEL_ROUTES_WGMMA(56, 33, 34)
  KERNEL_ROUTES_WGMMA(64, 37, 38) KERNEL_ROUTES_WGMMA(72, 41, 42) KERNEL_ROUTES_WGMMA(80, 45, 46)
  KERNEL_ROUTES_WGMMA(88, 49, 50) KERNEL_ROUTES_WGMMA(96, 53, 54) KERNEL_ROUTES_WGMMA(104, 57, 58)
  KERNEL_ROUTES_WGMMA(112, 61, 62) KERNEL_ROUTES_WGMMA(120, 65, 66) KERNEL_ROUTES_WGMMA(128, 69, 70)
  KERNEL_ROUTES_WGMMA(136, 73, 74) KERNEL_ROUTES_WGMMA(144, 77, 78) KERNEL_ROUTES_WGMMA(152, 81, 82)
  KERNEL_ROUTES_WGMMA(160, 85, 86) KERNEL_ROUTES_WGMMA(168, 89, 90) KERNEL_ROUTES_WGMMA(176, 93, 94)
  KERNEL_ROUTES_WGMMA(184, 97, 98) KERNEL_ROUTES_WGMMA(192, 101, 102) KERNEL_ROUTES_WGMMA(200, 105, 106)
  KERNEL_ROUTES_WGMMA(208, 109, 110) KERNEL_ROUTES_WGMMA(216, 113, 114) KERNEL_ROUTES_WGMMA(224, 117, 118)
  KERNEL_ROUTES_WGMMA(232, 121, 122) KERNEL_ROUTES_WGMMA(240, 125, 126) KERNEL_ROUTES_WGMMA(248, 129, 130)
  KERNEL_ROUTES_WGMMA(256, 133, 134)
#undef KERNEL_ROUTES_WGMMA
}

}  // namespace kernel_routes::ptx
