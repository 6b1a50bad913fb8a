// out = a @ b.T + bias for large batches, with the bits of core.cuh: on any GPU from sm_80, and for
// any alignment. sm90_gemm.cu is faster where it applies. kernels/gemm/plain_gemm.py sets the macros.
//
// A block takes 128 x COLUMNS outputs, and each of its warps 32 columns. The tree keeps up to four sums of each
// output. 128 columns read less shared memory for each MMA, but leave no registers for the top of a deep tree.
#include "bands.cuh"
#include "boxes.cuh"
#include "segments.cuh"
#include "squares.cuh"

using namespace kernel_routes;

using Element = Choose<FP16, Fp16, Bf16>;

constexpr int kWarps = 8, kThreads = kWarps * kLanes, kRows = 2 * kBoxSide;
constexpr int kSquaresAcross = 2, kWarpColumns = kSquaresAcross * kSquareSide, kWarpsAcross = COLUMNS / kWarpColumns;
constexpr int kWarpRows = kRows * kWarpsAcross / kWarps, kSquaresDown = kWarpRows / kSquareSide;
constexpr int kColumnSums = kSquaresDown * kSquareSums, kSums = kSquaresAcross * kColumnSums;
constexpr bool kTopIsApart = SEGMENTS >= 4 && kSums > 32;
static_assert(SEGMENTS <= 8 && STAGES >= 2);

// The matrices are described as they lie in memory, transposed or not.
struct Arguments {
  Matrix a, b;
  Gemm gemm;
  const u16* bias;
  void* out;
};

struct Stage {
  Box a[kRows / kBoxSide], b[COLUMNS / kBoxSide];
};
constexpr int kRingBytes = STAGES * sizeof(Stage);
static_assert(kRingBytes + TOP_IS_SHARED * kThreads * kSums * sizeof(float) == SHARED_BYTES);

struct AfterTheRing {
  __device__ Words& operator()(int i) { return reinterpret_cast<Words*>(ptx::shared_memory() + kRingBytes)[i * kThreads + threadIdx.x]; }
};

// The tree's left half, which is written once and read once: in shared memory if that has room.
using Top = SavedInMemory<kSums, Choose<TOP_IS_SHARED, AfterTheRing, OnTheStack<kSums>>>;

// This thread's share of the copies of an operand's kBoxes boxes.
template <bool kTransposed, int kBoxes>
class Fetcher {
  static constexpr int kPassLines = kThreads / kLineChunks;

 public:
  __device__ Fetcher(const Matrix& matrix, int first_row) : matrix_(matrix), first_row_(first_row) {
    first_ = matrix.data + ((kTransposed ? 0 : first_row) + line()) * matrix.stride + (kTransposed ? first_row : 0) + chunk() * kChunkValues;
  }

  __device__ void fetch(Box* boxes, int k) const {
    const u16* source = first_ + (kTransposed ? k * matrix_.stride : k);
    // The same in every thread, which spares the registers.
    const int rows_left = matrix_.rows - (kTransposed ? k : first_row_), columns_left = matrix_.columns - (kTransposed ? first_row_ : k);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
#pragma unroll
      for (int pass = 0; pass < kBoxSide; pass += kPassLines) {
        const int down = pass + (kTransposed ? 0 : box * kBoxSide), across = kTransposed ? box * kBoxSide : 0;
        copy_chunk<ALIGNED>(boxes[box].bytes + pass * kLineBytes + swizzled(line(), chunk()), source + down * matrix_.stride + across,
                            line() < rows_left - down ? columns_left - across - chunk() * kChunkValues : 0);
      }
  }

 private:
  __device__ static int line() { return threadIdx.x / kLineChunks; }
  __device__ static int chunk() { return threadIdx.x % kLineChunks; }

  const Matrix& matrix_;
  int first_row_;
  const u16* first_;
};

// Reads the 16 x 16 squares of a warp's rows. `lower` and `right` say which quarter this lane's address is in.
template <bool kTransposed>
class Squares {
 public:
  __device__ Squares(int first_row, int lower, int right) {
    const int line = lane_id() % 8, rows = first_row % kBoxSide / 8 + lower;
    first_ = first_row / kBoxSide * sizeof(Box) + (kTransposed ? swizzled(8 * right + line, rows) : swizzled(8 * rows + line, right));
  }

  // A move along a line flips bits of the swizzled chunk, and a move across lines leaves them.
  __device__ Words read(const Box* boxes, int square, int step) const {
    const int along = kTransposed ? square : step, across = kTransposed ? step : square;
    return ptx::load_matrices<kTransposed>(boxes->bytes + (first_ ^ along * 2 * sizeof(Words)) + across * kSquareSide * kLineBytes);
  }

 private:
  u32 first_;
};

__device__ inline int warp_row() { return threadIdx.x / kLanes / kWarpsAcross * kWarpRows; }
__device__ inline int warp_column() { return threadIdx.x / kLanes % kWarpsAcross * kWarpColumns; }

// Walks a split's segments through a ring of stages. Each segment begins a stage, and may end inside one.
class Walk {
 public:
  __device__ Walk(const Arguments& arguments, int first_row, int first_column, int first_segment)
      : gemm_(arguments.gemm),
        fetch_a_(arguments.a, first_row),
        fetch_b_(arguments.b, first_column),
        a_(warp_row(), lane_id() / 8 % 2, lane_id() / 16),
        b_(warp_column(), lane_id() / 16, lane_id() / 8 % 2),
        next_k_(first_segment * gemm_.segment_depth),
        next_segment_k_(next_k_ + gemm_.segment_depth),
        end_k_(gemm_.segment(first_segment + SEGMENTS - 1).end) {
#pragma unroll 1
    for (int index = 0; index < STAGES - 1; ++index) fetch_a(index), fetch_b(index);
    advance();
  }

  __device__ __forceinline__ void sum(float (&sums)[kSums], Range segment) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0;
    int left = segment.end - segment.begin;
#pragma unroll 1
    for (; left >= kBoxSide; left -= kBoxSide) {
      multiply(sums, 0, [&] { read_ahead(1), fetch_a(drained_); });
      multiply(sums, 1, [&] { read_ahead(2), fetch_b(drained_); });
      multiply(sums, 2, [&] { read_ahead(3); });
      multiply(sums, 3, [&] { advance(); });
    }
    if (left > 0) {
      fetch_a(drained_), fetch_b(drained_);
#pragma unroll 1
      for (int step = 0; step * kStepColumns < left; ++step) multiply(sums, step, [&] { read_ahead((step + 1) % kTileSteps); });
      advance();
    }
  }

 private:
  // What a step needs first. The registers have no room for a whole step's operands ahead.
  struct Operands {
    Words a, b[kSquaresAcross];
  };

  __device__ static Stage& stage(int index) { return reinterpret_cast<Stage*>(ptx::shared_memory())[index]; }

  // Past the split's end, copies read nothing. A branch around them would keep them from mixing with the arithmetic.
  __device__ int k_to_fetch() const { return next_k_ < end_k_ ? next_k_ : gemm_.depth; }

  __device__ __forceinline__ void fetch_a(int index) { fetch_a_.fetch(stage(index).a, k_to_fetch()); }

  // This completes the stage.
  __device__ __forceinline__ void fetch_b(int index) {
    fetch_b_.fetch(stage(index).b, k_to_fetch());
    ptx::commit_copies();
    next_k_ = min(next_k_ + kBoxSide, next_segment_k_);
    if (next_k_ == next_segment_k_) next_segment_k_ += gemm_.segment_depth;
  }

  __device__ __forceinline__ void advance() {
    ptx::wait_for_copies<STAGES - 2>();
    __syncthreads();
    drained_ = stage_;
    stage_ = stage_ + 1 == STAGES ? 0 : stage_ + 1;
    read_ahead(0);
  }

  __device__ __forceinline__ void read_ahead(int step) {
#pragma unroll
    for (int i = 0; i < kSquaresAcross; ++i) ahead_.b[i] = b_.read(stage(stage_).b, i, step);
    ahead_.a = a_.read(stage(stage_).a, 0, step);
  }

  // Calls halfway() once it has read its operands, so the tensor cores have work while that waits.
  template <class Halfway>
  __device__ __forceinline__ void multiply(float (&sums)[kSums], int step, Halfway halfway) {
    const Operands first = ahead_;
    Words a[kSquaresDown] = {first.a};
#pragma unroll
    for (int down = 1; down < kSquaresDown; ++down) a[down] = a_.read(stage(stage_).a, down, step);
#pragma unroll
    for (int down = 0; down < kSquaresDown; ++down) {
      if (down == kSquaresDown / 2) halfway();
#pragma unroll
      for (int across = 0; across < kSquaresAcross; ++across)
        add_to_square<Element>(sums + across * kColumnSums + down * kSquareSums, a[down], first.b[across]);
    }
  }

  const Gemm& gemm_;
  Fetcher<A_TRANSPOSED, kRows / kBoxSide> fetch_a_;
  Fetcher<B_TRANSPOSED, COLUMNS / kBoxSide> fetch_b_;
  Squares<A_TRANSPOSED> a_;
  Squares<B_TRANSPOSED> b_;
  int next_k_, next_segment_k_, end_k_;  // Positions along K of the copies, which run ahead.
  int stage_ = STAGES - 1, drained_;
  Operands ahead_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) sm80_gemm(const __grid_constant__ Arguments arguments) {
  const Gemm& gemm = arguments.gemm;
  const Place place = place_in_bands<16>(blockIdx.x, ceil_div(gemm.rows, kRows), ceil_div(gemm.columns, COLUMNS));
  const int first_row = place.row * kRows, first_column = place.column * COLUMNS, split = blockIdx.y;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  Walk walk(arguments, first_row, first_column, split * SEGMENTS);
  const auto sum_segment = [&](float (&leaf)[kSums], int index) { walk.sum(leaf, gemm.segment(index)); };
  float sums[kSums];
  if constexpr (kTopIsApart) {
    Top left;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      loop_tree<SEGMENTS / 2>(sums, split * SEGMENTS + half * SEGMENTS / 2, sum_segment);
      if (half == 0) left.save(sums);
    }
    left.add_to(sums);
  } else {
    loop_tree<SEGMENTS>(sums, split * SEGMENTS, sum_segment);
  }
  ptx::wait_for_copies<0>();

  using Value = Choose<OUT_FP32, float, u16>;
  const int row = first_row + warp_row();
#pragma unroll
  for (int i = 0; i < kSquaresAcross; ++i) {
    const int column = first_column + warp_column() + i * kSquareSide;
    if (arguments.bias)
      add_bias<kSquaresDown>(sums + i * kColumnSums, [&](int j) { return Element::widen(arguments.bias[min(column + j, gemm.columns - 1)]); });
    Value* first = static_cast<Value*>(arguments.out) + (i64(split) * gemm.rows + row) * gemm.columns + column;
    store_squares<Element, kSquaresDown, OUT_IN_FOURS>(sums + i * kColumnSums,
                                                       Corner<Value>{first, gemm.columns, gemm.rows - row, gemm.columns - column});
  }
}
