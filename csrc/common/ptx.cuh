// The project's inline PTX. What only sm_90a has is in sm90_ptx.cuh.
#pragma once

#include "types.cuh"

namespace kernel_routes::ptx {

__device__ inline char* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Starts a 16-byte copy to shared memory. A source that does not exist reads as zeros.
// No cache hints: L2::256B costs 5% of the bandwidth, and with an eviction policy CUDA 13.0's
// assembler can emit an illegal instruction.
__device__ inline void copy_async(void* shared, const void* global, bool exists = true) {
  if constexpr (kVariant >= 80) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(shared)), "l"(global), "r"(exists ? 16 : 0) : "memory");
  } else {  // Through registers; other warps hide the wait.
    Words value{};
    if (exists)
      asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(value[0]), "=r"(value[1]), "=r"(value[2]), "=r"(value[3]) : "l"(global));
    *static_cast<Words*>(shared) = value;
  }
}

__device__ inline void commit_copies() {
  if constexpr (kVariant >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPendingGroups>
__device__ inline void wait_for_copies() {
  if constexpr (kVariant >= 80) asm volatile("cp.async.wait_group %0;" :: "n"(kPendingGroups) : "memory");
}

// An mbarrier, from sm_80 on. Counting bytes and arriving in another block need sm_90.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address()), "r"(arrivals));
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address()) : "memory"); }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's copy_async calls so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(address()) : "memory");
  }

  // Arrives at the same barrier in another block of the cluster.
  __device__ void arrive_in(int block) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 :: "r"(address()), "r"(block) : "memory");
  }

  // Waits until the phase of this parity is over. A new barrier counts as past a phase of parity 1.
  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra AGAIN; }"
                 :: "r"(address()), "r"(parity) : "memory");
#else
    asm volatile("{ .reg .pred over; AGAIN: mbarrier.test_wait.parity.shared::cta.b64 over, [%0], %1;"
                 "@!over nanosleep.u32 20; @!over bra AGAIN; }"
                 :: "r"(address()), "r"(parity) : "memory");
#endif
  }

  __device__ u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

// Bulk copies, from sm_90 on. Addresses and sizes are multiples of 16.
__device__ inline void load_bytes(void* shared, const void* global, int bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(landed.address()) : "memory");
}

__device__ inline void prefetch_bytes_to_l2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(global), "r"(bytes));
}

// Each thread that wrote shared memory calls this, before the barrier that precedes a bulk copy from or to that place.
__device__ inline void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Programmatic dependent launch: the previous kernel may still be running until this returns.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// This is safe before that wait, since the previous kernel's writes land in L2 too.
__device__ inline void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" :: "l"(global)); }

// Reads past L1, which may hold stale lines until that wait.
__device__ inline Words load_from_l2(const void* global) {
  Words out;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "l"(global));
  return out;
}

// Loads with no branch. After a branch, the compiler would wait for one such load before it starts the next.
__device__ inline int load_word_if(bool exists, const void* global, int otherwise) {
  asm volatile("{ .reg .pred exists; setp.ne.b32 exists, %2, 0; @exists ld.global.b32 %0, [%1]; }" : "+r"(otherwise) : "l"(global), "r"(int(exists)));
  return otherwise;
}

__device__ inline int load_byte_if(bool exists, const void* global) {
  int out = 0;
  asm volatile("{ .reg .pred exists; setp.ne.b32 exists, %2, 0; @exists ld.global.u8 %0, [%1]; }" : "+r"(out) : "l"(global), "r"(int(exists)));
  return out;
}

// Has the compiler compute the value by this point.
__device__ inline void pin(u32& value) { asm volatile("" : "+r"(value)); }

// Has the compiler keep a local variable on the stack, and not in registers.
__device__ inline void keep_on_stack(void* local) { asm volatile("" :: "l"(local) : "memory"); }

// A flag in memory that other GPUs map. Whoever acquires it sees the writes before its release.
__device__ inline void release_to_peer(u64* flag, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" :: "l"(flag), "l"(value) : "memory");
}

__device__ inline u64 acquire_from_peer(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Clusters, from sm_90 on. With kPublish, blocks that wait see this thread's earlier writes.
template <bool kPublish>
__device__ inline void arrive_at_cluster() {
  if constexpr (kPublish)
    asm volatile("barrier.cluster.arrive;" ::: "memory");
  else
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A cluster barrier that orders shared memory only, and so waits for no global access.
__device__ inline void share_with_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  arrive_at_cluster<false>();
#else
  arrive_at_cluster<true>();
#endif
  wait_for_cluster();
}

// Maps a place in this block's shared memory to the same place in another block of the cluster.
__device__ inline void* in_block(void* shared, int block) {
  void* out;
  asm("mapa.u64 %0, %1, %2;" : "=l"(out) : "l"(shared), "r"(block));
  return out;
}

template <class Word>
__device__ inline Word read_in_block(const Word* shared, int block) {
  Word out;
#define KERNEL_ROUTES_READ(type, constraint)                                                                 \
  asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %1, %2; ld.shared::cluster." type " %0, [twin]; }" \
               : constraint(out) : "r"(shared_address(shared)), "r"(block) : "memory")
  if constexpr (sizeof(Word) == sizeof(u32))
    KERNEL_ROUTES_READ("u32", "=r");
  else
    KERNEL_ROUTES_READ("u64", "=l");
#undef KERNEL_ROUTES_READ
  return out;
}

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the row addresses of the i-th.
template <bool kTransposed = false>
__device__ inline Words load_matrices(const void* shared) {
  Words out;
#define KERNEL_ROUTES_LDMATRIX(modifier)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"  \
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                        \
               : "r"(shared_address(shared)) : "memory")
  if constexpr (kTransposed)
    KERNEL_ROUTES_LDMATRIX(".trans");
  else
    KERNEL_ROUTES_LDMATRIX("");
#undef KERNEL_ROUTES_LDMATRIX
  return out;
}

// sum (16 x 8) += a (16 x 16) * b (16 x 8)
template <bool kFp16>
__device__ inline void mma_16x8x16(float (&sum)[4], const Words& a, u32 b0, u32 b1) {
#define KERNEL_ROUTES_MMA(type)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "         \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kFp16)
    KERNEL_ROUTES_MMA("f16");
  else
    KERNEL_ROUTES_MMA("bf16");
#undef KERNEL_ROUTES_MMA
}

// Turing, FP16.
__device__ inline void mma_16x8x8(float (&sum)[4], u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "r"(a0), "r"(a1), "r"(b));
}

// Volta, FP16: four separate MMAs, each by lanes 4i to 4i + 3 and the four that are 16 higher.
__device__ inline void mma_8x8x4(float (&sum)[8], u32 a0, u32 a1, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
      "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]), "+f"(sum[4]), "+f"(sum[5]), "+f"(sum[6]), "+f"(sum[7])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}

// Ampere has only the fused form. Adding -0 changes nothing, not even a zero's sign.
__device__ inline u32 multiply_bf16_pairs(u32 a, u32 b) {
  u32 out;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(0x80008000));
  return out;
}

// One instruction each, good to about 2^-22.
__device__ inline float power_of_two(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline u16 round_to_bf16(float value) {
  u16 out;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out) : "f"(value));
  return out;
}

__device__ inline u32 round_to_bf16_pair(float first, float second) {
  u32 out;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(second), "f"(first));
  return out;
}

__device__ inline u16 round_to_fp16(float value) {
  u16 out;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out) : "f"(value));
  return out;
}

__device__ inline u32 round_to_fp16_pair(float first, float second) {
  u32 out;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(second), "f"(first));
  return out;
}

__device__ inline float widen_fp16(u16 bits) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(bits));
  return out;
}

}  // namespace kernel_routes::ptx
