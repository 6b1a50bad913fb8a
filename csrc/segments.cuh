// The order of summation (see core.cuh) for kernels in which one thread walks segment after segment.
#pragma once

#include "types.cuh"

namespace kernel_routes {

// out[split] = a @ b.T over that split's segments. Each split is a whole subtree.
struct Product {
  int rows;
  int columns;
  int depth;
  int segment_depth;  // A multiple of kStepColumns.
  int splits;

  __device__ Range segment(int index) const {
    const int begin = index * segment_depth;
    return {begin, min(begin + segment_depth, depth)};
  }
};

template <int kCount>
class SavedInRegisters {
 public:
  __device__ void save(const float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) saved_[i] = sums[i];
  }

  __device__ void add_to(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += saved_[i];
  }

 private:
  float saved_[kCount];
};

// Sums segments `first` to `first + kLeaves - 1` by a balanced tree. leaf(sums, index) sums one.
// Top says where a tree of eight keeps its left half.
template <int kLeaves, class Top, int kCount, class Leaf>
__device__ __forceinline__ void walk_tree(float (&sums)[kCount], int first, Leaf leaf) {
  if constexpr (kLeaves == 1) {
    leaf(sums, first);
  } else {
    Choose<kLeaves == 8, Top, SavedInRegisters<kCount>> left;
    walk_tree<kLeaves / 2, Top>(sums, first, leaf);
    left.save(sums);
    walk_tree<kLeaves / 2, Top>(sums, first + kLeaves / 2, leaf);
    left.add_to(sums);
  }
}

// The same as a loop, with one copy of the leaf's code.
template <int kLeaves, int kCount, class Leaf>
__device__ __forceinline__ void loop_tree(float (&sums)[kCount], int first, Leaf leaf) {
  constexpr int kLevels = kLeaves / 2 - kLeaves / 8;
  SavedInRegisters<kCount> left[kLevels + !kLevels] = {};
#pragma unroll 1
  for (int i = 0; i < kLeaves; ++i) {
    leaf(sums, first + i);
    // Each trailing one of i closes a subtree, and the zero above them opens one.
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const int low_bits = i & ((2 << level) - 1);
      if (low_bits == (2 << level) - 1) left[level].add_to(sums);
      if (low_bits == (1 << level) - 1) left[level].save(sums);
    }
  }
}

// The same tree over leaves that lie in memory.
template <int kLeaves, class Stride>
__device__ inline float sum_tree(const float* first, Stride stride) {
  if constexpr (kLeaves == 1)
    return *first;
  else
    return sum_tree<kLeaves / 2>(first, stride) + sum_tree<kLeaves / 2>(first + kLeaves / 2 * stride, stride);
}

}  // namespace kernel_routes
