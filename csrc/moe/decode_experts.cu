// One of the experts' two GEMMs, for runs of up to 32 rows. Each of a block's two warps takes a half.
#include "expert_core.cuh"

using namespace kernel_routes;

using Arguments = ExpertGemm;

// A run, as core.cuh takes its activations.
struct RunRows {
  const ExpertGemm& gemm;
  const int* list;  // Of its rows. Each warp has a copy in shared memory.
  int expert, rows, columns;
};

// With no sort, a lane has a slot. Every TOKENS-th slot of an expert leads a run of itself and the next ones.
__device__ RunRows run_led_by(int leader, const ExpertGemm& gemm, int* list) {
  const int own = lane_id() < gemm.routing.slots ? gemm.routing.expert_of(lane_id()) : kNone;
  const int expert = __shfl_sync(kAllLanes, own, leader);
  const u32 alike = __ballot_sync(kAllLanes, own == expert);
  const int first = __popc(alike & ((1u << leader) - 1)), place = __popc(alike & ((1u << lane_id()) - 1)) - first;
  if (own == expert && u32(place) < TOKENS) list[place] = lane_id();
  return {gemm, list, expert, expert == kNone || first % TOKENS ? 0 : min(__popc(alike) - first, TOKENS), gemm.x.columns};
}

__device__ RunRows sorted_run(int index, const ExpertGemm& gemm, int* list) {
  const Run run = gemm.routing.run(index);
  if (lane_id() < run.rows) list[lane_id()] = run.first_row + lane_id();
  return {gemm, list, run.expert, run.rows, gemm.x.columns};
}

class GatheredActivations : public Activations<TOKENS, true> {
  static constexpr int kPassRows = kLanes / kLineChunks, kPasses = TOKENS / kPassRows;

 public:
  using Source = RunRows;

  __device__ GatheredActivations(const RunRows& run, int, int) : x_(run.gemm.x), column_(lane_id() % kLineChunks * kChunkValues) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows_[pass] = line(pass) < run.rows ? run.gemm.row_of_x(run.list[line(pass)]) : kNone;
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

using Block = Core<Element, 2, ROW_TILES, TOKENS, STAGES, true, GatheredActivations>;
static_assert(Block::kSharedBytes + sizeof(int[2][TOKENS]) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1) decode_experts(const __grid_constant__ Arguments gemm) {
  // The second GEMM starts after the first has waited. It knows its expert, and can fetch weights early.
  if constexpr (kGated) ptx::wait_for_previous_kernel();
  const int blocks = gemm.blocks_of_a_run<Block::kRows>(), index = blockIdx.x % blocks, number = blockIdx.x / blocks;
  int* list = reinterpret_cast<int*>(ptx::shared_memory() + Block::kSharedBytes) + warp_id() * TOKENS;
  const RunRows run = gemm.routing.runs ? sorted_run(number, gemm, list) : run_led_by(number, gemm, list);
  if (!run.rows) {
    if (blockIdx.x == 0) ptx::wait_for_previous_kernel();  // So that this kernel cannot end before the last.
    return;
  }
  __syncwarp();

  const auto first_output = [&](int half) { return gemm.first_output<Block::kRows>(index, half); };
  Block block(run, 0, 0, 0, 1);
  const bool has_weight = accumulate_from(gemm.weight_row(run.expert, warp_id(), first_output(warp_id())), block, gemm);

  block.gather(Block::kRows, [&](int row, int offset, const float* sums) {
    const auto sum_of = [&](int half) {
      const float sum = has_weight ? sums[half * Block::kWarpFloats] : not_a_number();
      return gemm.bias ? sum + gemm.bias_of(gemm.weight_row(run.expert, half, first_output(half) + offset)) : sum;
    };
    u16* out = gemm.out + i64(list[row]) * gemm.outputs;
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half)
      if (const int output = first_output(half) + offset; output < gemm.outputs)
        out[output] = Element::round(kGated ? gemm.activate(sum_of(0), sum_of(1)) : sum_of(half));
  });
}
