// The indices of each row's k largest scores, ascending, with ties to the lower. kernels/attention/topk.py sets the macros.
//
// Scores become keys, the best one least. Up to three histograms narrow down the range of keys that holds
// the k-th. Counts are integers and nothing is collected on the way, so no input can overflow anything.
// A thread holds consecutive scores, so one scan then gives each chosen index its place.
// The blocks of a cluster take consecutive parts of a row, and read each other's histograms.
#include "ptx.cuh"

using namespace kernel_routes;

constexpr int kBins = 2048, kPasses = 3, kVectors = VALUES / 4;
constexpr int kWarps = THREADS / kLanes;
constexpr u32 kNan = 0xfffffffe, kAbsent = 0xffffffff;

struct Arguments {
  const float* scores;
  const int* lengths;
  const int* starts;
  int* out;
  i64 score_stride;
  i64 out_stride;
  int columns;
  int k;
};

struct Histogram {
  Words bins[kBins / 4];
  u32 beyond;  // The bin of keys that are out of range: counting them is cheaper than a branch.
  u32 groups[kLanes];  // The sums of 64 bins each.
};

// The k-th key lies from `low` to `low + span`. Keys in that range are ties, and the first `needed` are chosen.
struct Threshold {
  u32 low;
  u32 span;
  u32 needed;
  u32 ties;
  u32 less_before;  // In the cluster's earlier blocks.
  u32 ties_before;
};

struct Shared {
  Histogram histograms[kPasses];
  Threshold threshold;
  u32 warp_counts[2][kWarps];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
__device__ inline u32 from_lane(u32 value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

__device__ inline u32 key_of(u32 bits) {
  const float score = __uint_as_float(bits);
  if (score != score) return kNan;
  return score < 0 ? bits : ~bits & 0x7fffffff;  // -0.0 gets the key of 0.0.
}

// The sum over this lane and those before it.
__device__ inline u32 scan_warp(u32 value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

// One block's part of a row. It stays in registers if one sweep covers it, and else is read again.
class Part {
 public:
  __device__ Part(const float* row, int length, int block, int blocks) : row_(row), length_(length) {
    const int misalignment = u64(row) / sizeof(float) % 4;
    const int per_thread = ceil_div(length + misalignment, 4 * THREADS * blocks);
    sweeps_ = ceil_div(per_thread, kVectors);
    vectors_ = min(per_thread, kVectors);
    first_ = (block * sweeps_ * THREADS + threadIdx.x) * 4 * vectors_ - misalignment;
    if (sweeps_ == 1) load(0);
  }

  template <class Visit>
  __device__ void for_each_sweep(Visit visit) {
#pragma unroll 1
    for (int sweep = 0; sweep < sweeps_; ++sweep) {
      if (sweeps_ > 1) load(sweep);
      visit(sweep);
    }
  }

  // visit(key, i) for the score at first_index(sweep) + i.
  template <class Visit>
  __device__ void for_each_key(Visit visit) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      if (v < vectors_) {
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(keys_[v][i], 4 * v + i);
      }
  }

  __device__ int first_index(int sweep) const { return first_ + sweep * THREADS * 4 * vectors_; }

 private:
  __device__ void load(int sweep) {
    const int first = first_index(sweep);
    const u32* bits = reinterpret_cast<const u32*>(row_) + first;
    if (first >= 0 && first + 4 * vectors_ <= length_) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        if (v < vectors_) keys_[v] = reinterpret_cast<const Words*>(bits)[v];
#pragma unroll
      for (int i = 0; i < VALUES; ++i) keys_[i / 4][i % 4] = key_of(keys_[i / 4][i % 4]);
      return;
    }
#pragma unroll
    for (int i = 0; i < VALUES; ++i) keys_[i / 4][i % 4] = u32(first + i) < length_ ? bits[i] : 0;
#pragma unroll
    for (int i = 0; i < VALUES; ++i)
      keys_[i / 4][i % 4] = u32(first + i) < length_ ? key_of(keys_[i / 4][i % 4]) : kAbsent;
  }

  const float* row_;
  int length_;
  int sweeps_;
  int vectors_;
  int first_;
  Words keys_[kVectors] = {};
};

__device__ inline void sum_groups(Histogram& histogram) {
#pragma unroll
  for (int i = threadIdx.x; i < kBins / 4; i += THREADS) {
    const Words bins = histogram.bins[i];
    u32 sum = bins[0] + bins[1] + bins[2] + bins[3];
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) sum += from_lane(sum, lane_id() ^ distance);
    if (i % 16 == 0) histogram.groups[i / 16] = sum;
  }
}

// A count over all of the row's blocks, and over those before this one. A u64 holds two.
template <class Word>
struct Count {
  Word all;
  Word before;
};

template <class Word>
__device__ inline Count<Word> count_over_blocks(const Word* counter, int block, int blocks) {
  if (CLUSTER == 1 || blocks == 1) return {*counter, 0};
  Count<Word> count{};
  if constexpr (CLUSTER > 1) {
    Word found[CLUSTER];
#pragma unroll
    for (int other = 0; other < CLUSTER; ++other) found[other] = ptx::read_in_block(counter, min(other, blocks - 1));
#pragma unroll
    for (int other = 0; other < CLUSTER; ++other) {
      if (other == block) count.before = count.all;
      if (other < blocks) count.all += found[other];
    }
  }
  return count;
}

// One warp finds the group that holds the k-th key, and then the bin.
__device__ inline Threshold narrow(Threshold threshold, Histogram& histogram, int shift, int block, int blocks) {
  u32 less_before = 0;
  const auto find_lane = [&](Count<u32> count) {
    const u32 sum = scan_warp(count.all);
    const int found = __popc(__ballot_sync(kAllLanes, sum < threshold.needed));
    threshold.needed -= from_lane(sum - count.all, found);
    if (lane_id() < found) less_before += count.before;
    return found;
  };
  const int group = find_lane(count_over_blocks(&histogram.groups[lane_id()], block, blocks));
  const auto pair = count_over_blocks(reinterpret_cast<u64*>(histogram.bins) + group * kLanes + lane_id(), block, blocks);
  const Count<u32> first{u32(pair.all), u32(pair.before)}, second{u32(pair.all >> 32), u32(pair.before >> 32)};
  const int lane = find_lane({first.all + second.all, first.before + second.before});

  const u32 in_first = from_lane(first.all, lane);
  const bool is_second = in_first < threshold.needed;
  if (is_second) threshold.needed -= in_first;
  if (is_second && lane_id() == lane) less_before += first.before;
  threshold.low += (2 * (group * kLanes + lane) + is_second) << shift;
  threshold.span = (1u << shift) - 1;
  threshold.ties = from_lane(is_second ? second.all : first.all, lane);
  if (CLUSTER > 1 && blocks > 1) {
    threshold.ties_before = from_lane(is_second ? second.before : first.before, lane);
    threshold.less_before += from_lane(scan_warp(less_before), kLanes - 1);
  }
  return threshold;
}

__device__ inline void sync_blocks(int blocks) {
  if (CLUSTER == 1 || blocks == 1) return __syncthreads();
  if constexpr (CLUSTER > 1) ptx::share_with_cluster();
}

__device__ inline Threshold find_threshold(Part& part, u32 k, int block, int blocks) {
  Threshold threshold{0, kAbsent, k, kAbsent, 0, 0};
#pragma unroll 1
  for (int pass = 0; pass < kPasses && threshold.ties != threshold.needed; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    Histogram& histogram = shared().histograms[pass];
    u32* bins = reinterpret_cast<u32*>(histogram.bins);
    part.for_each_sweep([&](int) {
      part.for_each_key([&](u32 key, int) {
        atomicAdd(bins + min((key - threshold.low) >> shift, u32(kBins)), 1u);
      });
    });
    __syncthreads();
    sum_groups(histogram);
    sync_blocks(blocks);
    if (threadIdx.x < kLanes) {
      threshold = narrow(threshold, histogram, shift, block, blocks);
      if (threadIdx.x == 0) shared().threshold = threshold;
    }
    __syncthreads();
    threshold = shared().threshold;
  }
  return threshold;
}

__device__ inline void write_indices(Part& part, Threshold threshold, int* out) {
  part.for_each_sweep([&](int sweep) {
    u32 less = 0, ties = 0;  // A bit for each of this thread's keys.
    part.for_each_key([&](u32 key, int i) {
      less |= u32(key < threshold.low) << i;
      ties |= u32(key - threshold.low <= threshold.span) << i;
    });
    // Both counts share a word.
    const u32 mine = __popc(less) << 16 | __popc(ties), in_warp = scan_warp(mine);
    u32* warp_counts = shared().warp_counts[sweep % 2];
    if (lane_id() == kLanes - 1) warp_counts[threadIdx.x / kLanes] = in_warp;
    __syncthreads();
    const u32 warps = scan_warp(lane_id() < kWarps ? warp_counts[lane_id()] : 0);
    const u32 before = from_lane(warps, threadIdx.x / kLanes) - from_lane(in_warp, kLanes - 1) + in_warp - mine;

    u32 ties_before = threshold.ties_before + (before & 0xffff);
    int* place = out + threshold.less_before + (before >> 16) + min(ties_before, threshold.needed);
    for (u32 left = less | (ties_before < threshold.needed ? ties : 0); left; left &= left - 1) {
      const int i = __ffs(left) - 1;
      if ((less >> i & 1) || ties_before++ < threshold.needed) *place++ = part.first_index(sweep) + i;
    }
    const u32 total = from_lane(warps, kLanes - 1);
    threshold.less_before += total >> 16;
    threshold.ties_before += total & 0xffff;
  });
}

#if CLUSTER > 1
#define GROUPING __cluster_dims__(CLUSTER, 1, 1)
#else
#define GROUPING
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 2) GROUPING topk(const __grid_constant__ Arguments arguments) {
  const int row = blockIdx.x / CLUSTER, block = blockIdx.x % CLUSTER, k = arguments.k;
  for (Histogram& histogram : shared().histograms)
    for (int i = threadIdx.x; i < kBins / 4; i += THREADS) histogram.bins[i] = {};
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int start = arguments.starts ? min(max(arguments.starts[row], 0), arguments.columns) : 0;
  const int length = min(arguments.lengths[row], arguments.columns - start);
  const int blocks = length > THREADS * VALUES ? min(ceil_div(length, 4 * THREADS), CLUSTER) : 1;
  int* out = arguments.out + row * arguments.out_stride;
  if (block >= blocks) return;
  if (length <= k) {  // Such a row may never have been scored.
    for (int i = threadIdx.x; i < k; i += THREADS) out[i] = i < length ? i : -1;
    return;
  }

  Part part(arguments.scores + row * arguments.score_stride + start, length, block, blocks);
  __syncthreads();
  const Threshold threshold = find_threshold(part, k, block, blocks);
  // No block may leave while another can still read its histograms.
  if constexpr (CLUSTER > 1)
    if (blocks > 1) ptx::arrive_at_cluster<false>();
  write_indices(part, threshold, out);
  if constexpr (CLUSTER > 1)
    if (blocks > 1) ptx::wait_for_cluster();
}
