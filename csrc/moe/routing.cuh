// Which expert takes which tokens. A slot is one of a token's top k. experts_sort.cu gives each slot
// a row, with an expert's rows together, and cuts those into runs that one block can multiply.
#pragma once

#include "ptx.cuh"

namespace kernel_routes {

constexpr int kNone = -1;

struct alignas(16) Run {
  int expert;
  int first_row;
  int rows;
};

// Bypasses L1, since later kernels read the routing before they wait for their predecessor.
template <class T>
__device__ inline T read_fresh(const T* value) { return *static_cast<const volatile T*>(value); }

// Adding zero turns -0 into 0, so that it does not matter how many empty slots a kernel has added.
__device__ inline float scaled_total(float total, float scale) { return (total + 0.0f) * scale; }

struct Routing {
  const void* ids;
  const int* expert_map;  // If there is one, it takes an id to an expert of this rank.
  // With no sort these are null, and each slot is a row.
  int* run_count;
  Run* runs;
  int* row_of_slot;
  int* token_of_row;
  int slots, top_k, experts, mapped_ids, ids_are_wide;

  template <class Id>
  __device__ i64 id_of(int slot) const { return read_fresh(static_cast<const Id*>(ids) + slot); }

  // An id that names no expert here gives kNone.
  __device__ int expert_with(i64 id) const {
    if (expert_map) id = u64(id) < mapped_ids ? read_fresh(expert_map + id) : kNone;
    return u64(id) < experts ? id : kNone;
  }

  __device__ int expert_of(int slot) const { return expert_with(ids_are_wide ? id_of<i64>(slot) : id_of<int>(slot)); }

  // Each GEMM has a counter after `run_count`, from which its blocks may take their tiles. The sort zeroes them.
  __device__ int* dealt_tiles(bool is_first_gemm) const { return run_count + 1 + is_first_gemm; }

  __device__ Run sorted_run(int index) const {
    return {read_fresh(&runs[index].expert), read_fresh(&runs[index].first_row), read_fresh(&runs[index].rows)};
  }

  // Past the last run, one with no rows.
  __device__ Run run(int index) const {
    const Run found = sorted_run(index);
    return index < read_fresh(run_count) ? found : Run{};
  }

  __device__ int token_of(int row) const { return runs ? token_of_row[row] : row / top_k; }
  __device__ int row_of(int slot) const { return runs ? read_fresh(row_of_slot + slot) : expert_of(slot) == kNone ? kNone : slot; }
};

}  // namespace kernel_routes
