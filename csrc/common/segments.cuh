// The order of summation (see core.cuh) for kernels in which one thread walks segment after segment.
#pragma once

#include "types.cuh"

namespace kernel_routes {

// out[split] = a @ b.T over that split's segments. Each split is a whole subtree.
struct Gemm {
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
  float saved_[kCount] = {};
};

// place(i) is where this thread keeps its i-th four sums.
template <int kCount, class Place>
class SavedInMemory {
 public:
  __device__ void save(const float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      place_(i / 4) = {{__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]), __float_as_uint(sums[i + 2]), __float_as_uint(sums[i + 3])}};
  }

  __device__ void add_to(float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const Words saved = place_(i / 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += __uint_as_float(saved[j]);
    }
  }

 private:
  Place place_;
};

template <int kCount>
class OnTheStack {
 public:
  // threadIdx.y is zero. Only an index that the compiler cannot foresee keeps an array out of the registers.
  __device__ Words& operator()(int i) { return stack_[threadIdx.y + i]; }

 private:
  Words stack_[kCount / 4];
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

// Each trailing one of a leaf's index closes a subtree, and the zero above them opens one.
template <int kLeaves, int kCount, class Saved>
__device__ __forceinline__ void reduce_level(float (&sums)[kCount], Saved& left, int index) {
  const int low_bits = index & (2 * kLeaves - 1);
  if (low_bits == 2 * kLeaves - 1) left.add_to(sums);
  if (low_bits == kLeaves - 1) left.save(sums);
}

// `walk_tree` as a loop, with one copy of the leaf's code. Middle keeps the sum of two leaves, and Top that of four.
template <int kLeaves, class Middle, class Top, int kCount, class Leaf>
__device__ __forceinline__ void loop_tree(float (&sums)[kCount], int first, Leaf leaf) {
  SavedInRegisters<kCount> one;
  Middle two;
  Top four;
#pragma unroll 1
  for (int i = 0; i < kLeaves; ++i) {
    leaf(sums, first + i);
    if constexpr (kLeaves > 1) reduce_level<1>(sums, one, i);
    if constexpr (kLeaves > 2) reduce_level<2>(sums, two, i);
    if constexpr (kLeaves > 4) reduce_level<4>(sums, four, i);
  }
}

template <int kLeaves, int kCount, class Leaf>
__device__ __forceinline__ void loop_tree(float (&sums)[kCount], int first, Leaf leaf) {
  loop_tree<kLeaves, SavedInRegisters<kCount>, SavedInRegisters<kCount>>(sums, first, leaf);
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
