// One of the experts' two products, for runs of up to 32 rows. Each of a block's two warps takes a half.
#include "core.cuh"
#include "expert_product.cuh"
#include "reader.cuh"

using namespace kernel_routes;

using Arguments = ExpertProduct;

// The rows of x that a run multiplies.
struct RunRows {
  const ExpertProduct& product;
  int first_row, rows, columns;
};

class GatheredActivations : public Activations<TOKENS, true> {
  static constexpr int kPassRows = kLanes / kLineChunks, kPasses = TOKENS / kPassRows;

 public:
  using Source = RunRows;

  __device__ GatheredActivations(const RunRows& run, int, int) : x_(run.product.x), column_(lane_id() % kLineChunks * kChunkValues) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows_[pass] = line(pass) < run.rows ? run.product.row_of_x(run.first_row + line(pass)) : kNone;
  }

  __device__ void fetch(char* slot) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (rows_[pass] != kNone)
        copy_chunk<true>(slot + swizzled(line(pass), lane_id() % kLineChunks), x_.data + column_ + i64(rows_[pass]) * int(x_.stride),
                         x_.columns - column_);
    column_ += kTileColumns;
  }

 private:
  __device__ static int line(int pass) { return pass * kPassRows + lane_id() / kLineChunks; }

  const Matrix& x_;
  int column_;
  int rows_[kPasses];
};

template <class Weight>
struct RowsFrom {
  const Weight& weight;
  int first_row;
};

template <class Reader>
struct OffsetReader : Reader {
  OffsetReader() = default;
  template <class Weight>
  __device__ OffsetReader(const RowsFrom<Weight>& rows, int row_tile, Range tiles)
      : Reader(rows.weight, rows.first_row / kTileRows + row_tile, tiles) {}
};

using Block = Core<Element, 2, ROW_TILES, TOKENS, STAGES, true, GatheredActivations>;
static_assert(Block::kSharedBytes == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1) experts(const __grid_constant__ Arguments product) {
  // The second product starts after the first has waited. It knows its expert, and can fetch weights early.
  if constexpr (kGated) ptx::wait_for_previous_kernel();
  const int blocks = product.blocks_of_a_run<Block::kRows>(), index = blockIdx.x % blocks;
  const Run run = product.routing.run(blockIdx.x / blocks);
  if (!run.rows) return ptx::wait_for_previous_kernel();

  const auto first_output = [&](int half) { return product.first_output<Block::kRows>(index, half); };
  const RunRows x{product, run.first_row, run.rows, product.x.columns};
  const int first_row = product.weight_row(run.expert, warp_id(), first_output(warp_id()));
  Block block(x, 0, 0, 0, 1);
#if FORMAT
  const bool has_weight = block.accumulate<OffsetReader<StoredReader<Element>>>(RowsFrom<StoredMatrix>{product.stored, first_row});
#else
  const bool has_weight = block.accumulate<OffsetReader<PlainReader<true>>>(RowsFrom<Matrix>{product.plain, first_row});
#endif

  block.gather(Block::kRows, [&](int row, int offset, const float* sums) {
    const auto sum_of = [&](int half) {
      const float sum = has_weight ? sums[half * Block::kWarpFloats] : not_a_number();
      return product.bias ? sum + product.bias_of(product.weight_row(run.expert, half, first_output(half) + offset)) : sum;
    };
    u16* out = product.out + i64(run.first_row + row) * product.outputs;
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half)
      if (const int output = first_output(half) + offset; output < product.outputs)
        out[output] = Element::round(kGated ? product.activate(sum_of(0), sum_of(1)) : sum_of(half));
  });
}
