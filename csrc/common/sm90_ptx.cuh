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
#define KERNEL_ROUTES_SUMS_16 "%5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20"
#define KERNEL_ROUTES_SUMS_32 KERNEL_ROUTES_SUMS_16 \
  ", %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36"
#define KERNEL_ROUTES_SUMS_36 KERNEL_ROUTES_SUMS_32 ", %37, %38, %39, %40"
#define KERNEL_ROUTES_SUMS_64 KERNEL_ROUTES_SUMS_36 \
  ", %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52" \
  ", %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68"
#define KERNEL_ROUTES_SUMS_68 KERNEL_ROUTES_SUMS_64 ", %69, %70, %71, %72"
#define KERNEL_ROUTES_SUMS_80 KERNEL_ROUTES_SUMS_68 \
  ", %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84"
#define KERNEL_ROUTES_SUMS_96 KERNEL_ROUTES_SUMS_80 \
  ", %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100"
#define KERNEL_ROUTES_SUMS_128 KERNEL_ROUTES_SUMS_96 \
  ", %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116" \
  ", %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130, %131, %132"
#define KERNEL_ROUTES_TYPED(type, width, flag, transposed, names, ...)                                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;"                                                \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" names "}, "             \
               "{%0, %1, %2, %3}, %4, add, 1, 1, " transposed "; }"                                             \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), __VA_ARGS__                           \
               : "r"(int(accumulate)), "n"(int(kTransposedB)))
#define KERNEL_ROUTES_WGMMA(width, ...)                                           \
  if constexpr (2 * kSums == width) {                                             \
    if constexpr (kFp16) KERNEL_ROUTES_TYPED("f16", width, __VA_ARGS__);          \
    else KERNEL_ROUTES_TYPED("bf16", width, __VA_ARGS__);                         \
  }
  KERNEL_ROUTES_WGMMA(32, "%21", "%22", KERNEL_ROUTES_SUMS_16, KERNEL_ROUTES_16(0))
  KERNEL_ROUTES_WGMMA(64, "%37", "%38", KERNEL_ROUTES_SUMS_32, KERNEL_ROUTES_32(0))
  KERNEL_ROUTES_WGMMA(72, "%41", "%42", KERNEL_ROUTES_SUMS_36, KERNEL_ROUTES_32(0), KERNEL_ROUTES_4(32))
  KERNEL_ROUTES_WGMMA(128, "%69", "%70", KERNEL_ROUTES_SUMS_64, KERNEL_ROUTES_64(0))
  KERNEL_ROUTES_WGMMA(136, "%73", "%74", KERNEL_ROUTES_SUMS_68, KERNEL_ROUTES_64(0), KERNEL_ROUTES_4(64))
  KERNEL_ROUTES_WGMMA(160, "%85", "%86", KERNEL_ROUTES_SUMS_80, KERNEL_ROUTES_64(0), KERNEL_ROUTES_16(64))
  KERNEL_ROUTES_WGMMA(192, "%101", "%102", KERNEL_ROUTES_SUMS_96, KERNEL_ROUTES_64(0), KERNEL_ROUTES_32(64))
  KERNEL_ROUTES_WGMMA(256, "%133", "%134", KERNEL_ROUTES_SUMS_128, KERNEL_ROUTES_64(0), KERNEL_ROUTES_64(64))
#undef KERNEL_ROUTES_WGMMA
}

}  // namespace kernel_routes::ptx
