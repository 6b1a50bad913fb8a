// out = a @ b.T + bias for large batches on sm_90, with the bits of core.cuh. kernels/gemm/plain_gemm.py sets the macros.
//
// Blocks are persistent, and take 128 x 128 tiles in turn. One thread streams the operands through a
// ring, and two warpgroups multiply 64 rows each. The tree needs four sums for each output: three fill
// the registers and the fourth is in shared memory, which is why tiles are no larger. Blocks of a
// cluster share operands, to make up for that.
#include "boxes.cuh"
#include "elements.cuh"
#include "sm90_ptx.cuh"
#include "sm90_ring.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kTileSide = 2 * kBoxSide;
constexpr int kCluster = CLUSTER_ROWS * CLUSTER_COLUMNS;
constexpr int kGroupThreads = 4 * kLanes;
constexpr int kConsumerWarps = 8;
constexpr int kSums = 64;
using Tiles = TileOrder<kTileSide, kTileSide, CLUSTER_ROWS, CLUSTER_COLUMNS>;
using Ring = RingPosition<STAGES>;

struct Arguments {
  ptx::TensorMap a, b, out;
  Gemm gemm;
  const u16* bias;
};

struct Stage {
  Box a[2], b[2];
};

struct Shared {
  Stage stages[STAGES];
  float4 scratch[kConsumerWarps][kSums / 4][kLanes];  // The tree's top level, then the output.
  ptx::Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

// Two blocks that need the same operand each load half of it for both.
template <bool kTransposed, int kSharers>
__device__ void load_operand(Box (&boxes)[2], const ptx::TensorMap& map, int first_row, int k, ptx::Barrier& landed,
                             int place, u16 sharers) {
#pragma unroll
  for (int i = 0; i < 2 / kSharers; ++i) {
    const int half = i + place, row = first_row + half * kBoxSide;
    const int x = kTransposed ? row : k, y = kTransposed ? k : row;
    if constexpr (kSharers == 1)
      ptx::load_box(&boxes[half], map, x, y, landed);
    else
      ptx::load_box(&boxes[half], map, x, y, landed, sharers);
  }
}

__device__ void produce(const Arguments& arguments) {
  const Gemm& gemm = arguments.gemm;
  const int row_in_cluster = Tiles::row_in_cluster(), column_in_cluster = Tiles::column_in_cluster();
  const u16 same_row = (1 | 1 << CLUSTER_ROWS) << row_in_cluster, same_column = 3 << 2 * column_in_cluster;
  Ring ring;
  Tiles::for_each(gemm, [&](int row, int column, int split) {
#pragma unroll 1
    for (int index = 0; index < SEGMENTS; ++index) {
      const Range segment = gemm.segment(split * SEGMENTS + index);
#pragma unroll 1
      for (int k = segment.begin; k < segment.end; k += kBoxSide, ring.advance()) {
        Stage& stage = shared().stages[ring.stage];
        ptx::Barrier& full = shared().full[ring.stage];
        shared().empty[ring.stage].wait(ring.parity ^ 1);
        full.arrive_and_expect(sizeof(Stage));
        load_operand<B_TRANSPOSED, CLUSTER_ROWS>(stage.b, arguments.b, column, k, full, row_in_cluster, same_column);
        load_operand<A_TRANSPOSED, CLUSTER_COLUMNS>(stage.a, arguments.a, row, k, full, column_in_cluster, same_row);
      }
    }
  });
}

__device__ inline int consumer_warp() { return warp_id() - kGroupThreads / kLanes; }

// The warp's scratch, once the copy engine has read the last tile's output from it.
__device__ inline auto& free_scratch() {
  ptx::wait_until_boxes_are_read();
  __syncwarp();
  return shared().scratch[consumer_warp()];
}

struct SavedInScratch {
  __device__ void save(const float (&sums)[kSums]) {
    auto& scratch = free_scratch();
#pragma unroll
    for (int i = 0; i < kSums; i += 4) scratch[i / 4][lane_id()] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }

  __device__ void add_to(float (&sums)[kSums]) const {
    const auto& scratch = shared().scratch[consumer_warp()];
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 saved = scratch[i / 4][lane_id()];
      sums[i] += saved.x, sums[i + 1] += saved.y, sums[i + 2] += saved.z, sums[i + 3] += saved.w;
    }
  }
};

__device__ __forceinline__ void sum_segment(float (&sums)[kSums], Range segment, int group, Ring& ring) {
  constexpr int kStepA = A_TRANSPOSED ? kStepColumns * kLineChunks : 2;
  constexpr int kStepB = B_TRANSPOSED ? kStepColumns * kLineChunks : 2;
  int held = -1;  // The stage that the wgmmas in flight read.
  const auto release = [&] {
    if (held >= 0 && lane_id() < kCluster) shared().empty[held].arrive_in(lane_id());
  };
  const auto multiply_stage = [&](bool is_whole, int steps) {
    const Stage& stage = shared().stages[ring.stage];
    const u64 a = ptx::describe_operand(&stage.a[group], sizeof(Box)), b = ptx::describe_operand(stage.b, sizeof(Box));
    const auto multiply = [&](int first_step, int count) {
      ptx::wgmma_fence();
#pragma unroll
      for (int step = first_step; step < first_step + count; ++step)
        ptx::wgmma_64x128x16<FP16, A_TRANSPOSED, B_TRANSPOSED>(sums, a + step * kStepA, b + step * kStepB);
      ptx::wgmma_commit();
    };
    shared().full[ring.stage].wait(ring.parity);
    if (is_whole) multiply(0, kTileSteps);
#pragma unroll 1
    for (int step = 0; !is_whole && step < steps; ++step) multiply(step, 1);
    ptx::wgmma_wait<1>();
    release();
    held = ring.stage;
    ring.advance();
  };

#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = 0;
  ptx::pin(sums);
  int steps = ceil_div(max(segment.end - segment.begin, 0), kStepColumns);
#pragma unroll 1
  for (; steps >= kTileSteps; steps -= kTileSteps) multiply_stage(true, kTileSteps);
  if (steps) multiply_stage(false, steps);  // The rest of this stage belongs to the next segment.
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  release();
}

// A warp's 16 rows leave through its scratch, as boxes of 128-byte lines.
__device__ void store(float (&sums)[kSums], const Arguments& arguments, int first_row, int first_column, int split) {
  using Pair = Choose<OUT_FP32, float2, u32>;
  constexpr int kValueBytes = sizeof(Pair) / 2, kOutBoxColumns = kLineBytes / kValueBytes;
  constexpr int kOutBoxBytes = kTileRows * kLineBytes;
  const auto column_of = [](int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; };
  if (arguments.bias) {
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      sums[i] += Element::widen(arguments.bias[min(first_column + column_of(i), arguments.gemm.columns - 1)]);
  }
  char* boxes = reinterpret_cast<char*>(free_scratch());
#pragma unroll
  for (int i = 0; i < kSums; i += 2) {
    const int line = i / 2 % 2 * 8 + lane_id() / 4, byte = column_of(i) * kValueBytes % kLineBytes;
    char* place = boxes + i / 4 * 8 / kOutBoxColumns * kOutBoxBytes + swizzled(line, byte / 16) + byte % 16;
    if constexpr (OUT_FP32)
      *reinterpret_cast<float2*>(place) = {sums[i], sums[i + 1]};
    else
      *reinterpret_cast<u32*>(place) = Element::round_pair(sums[i], sums[i + 1]);
  }
  ptx::publish_to_copy_engine();
  __syncwarp();
  if (lane_id() != 0) return;
#pragma unroll
  for (int box = 0; box < kTileSide / kOutBoxColumns; ++box)
    ptx::store_box(boxes + box * kOutBoxBytes, arguments.out, first_column + box * kOutBoxColumns, first_row, split);
}

__device__ void consume(const Arguments& arguments) {
  const Gemm& gemm = arguments.gemm;
  const int warp = consumer_warp();
  Ring ring;
  Tiles::for_each(gemm, [&](int row, int column, int split) {
    float sums[kSums];
    walk_tree<SEGMENTS, SavedInScratch>(sums, split * SEGMENTS, [&](float (&leaf)[kSums], int index) {
      sum_segment(leaf, gemm.segment(index), warp / 4, ring);
    });
    store(sums, arguments, row + warp * kTileRows, column, split);
    __syncwarp();
  });
  ptx::wait_until_boxes_are_read();
}

extern "C" __global__ void __launch_bounds__(3 * kGroupThreads, 1) __cluster_dims__(kCluster, 1, 1)
    sm90_gemm(const __grid_constant__ Arguments arguments) {
  if (threadIdx.x < STAGES) {
    shared().full[threadIdx.x].init(1);
    shared().empty[threadIdx.x].init(kConsumerWarps * kCluster);
  } else if (threadIdx.x == kLanes) {
    ptx::prefetch_map(arguments.a), ptx::prefetch_map(arguments.b), ptx::prefetch_map(arguments.out);
  }
  __syncthreads();
  ptx::sync_cluster();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  // No block may leave while another can still signal it.
  if (consumer_warp() < 0) {
    ptx::decrease_registers<40>();
    if (threadIdx.x == 0) produce(arguments);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::increase_registers<232>();
    consume(arguments);
    ptx::sync_cluster();
  }
}
