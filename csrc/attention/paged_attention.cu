// Attention of a few query tokens a sequence on a paged KV cache, packed or plain, in the order of softmax.cuh.
//
// Keys and values take the wide side of the mma, and rows of queries the narrow one. In each step, a warp fetches and
// scores its own tiles of 16 keys. The warps then exchange weights, and each sums its own columns of all the step's
// values. So a block keeps one chain of sums, as a prefill kernel would, and its warps have nothing to merge.
//
// The schedule and the block table are read before the previous kernel has ended, so they must be older than it.
#include "kv_readers.cuh"
#include "schedule.cuh"
#include "softmax.cuh"

using namespace kernel_routes;

struct Arguments {
  PagedCache cache;
  const char* values;  // Of a plain cache, whose keys are in `cache`. They have the same strides.
  const OverflowPool* pool;
  Schedule schedule;
  AttentionOutput output;
  PartialRow* partials;
  const u16* queries;
  i64 query_token_stride;
  i64 query_head_stride;
  const int* block_table;
  i64 table_stride;
  int table_rows;
  int unit_rows;
  int window;
  int window_rows;  // The window times the group, or more than any sequence has.
  float scale;
  float softcap;  // Zero for none.
};

using Reader = Choose<PACKED, PackedReader, PlainReader>;

constexpr int kThreads = WARPS * kLanes;
constexpr int kStages = STAGES;
constexpr int kRowTiles = ROW_TILES;  // Of 8 rows each.
constexpr int kTiles = kStepTokens / kTileTokens;
constexpr int kScoringWarps = WARPS < kTiles ? WARPS : kTiles;
constexpr int kWarpTiles = kTiles / kScoringWarps;
constexpr int kWarpColumns = kHeadSize / WARPS;
constexpr int kColumnTiles = kWarpColumns / 16;
constexpr int kQueryRowBytes = 2 * kHeadSize + 16;
constexpr u32 kNoPage = ~0u;
constexpr u32 kOnes = 0x3f803f80;
static_assert(kWarpColumns % 32 == 0 && kShortestSpan % kStepTokens == 0);

struct alignas(16) SharedMemory {
  char stages[kStages][kTiles][kTileTokens * Reader::kRowBytes];
  char queries[8 * kRowTiles][kQueryRowBytes];
  u32 weights[kRowTiles][kStepTokens][4];  // BF16, with a row of queries in each column.
  float maxima[kRowTiles][8][kScoringWarps];
  char planes[kTiles][kTileTokens * Reader::kPlaneRowBytes + 16];

  __device__ Reader reader(int stage, int tile) { return {stages[stage][tile], planes[tile]}; }
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// In an mma's result, a lane holds two rows of queries, for each of two keys or columns that are 8 apart.
__device__ int lane_row(int row_tile, int which) { return 8 * row_tile + lane_id() % 4 * 2 + which; }
__device__ int lane_line(int which) { return lane_id() / 4 + 8 * which; }

// Copies one warp's tiles to shared memory, step after step. Slots outside the item may be stale, and read as zeros.
// With CONTIGUOUS, a tile is one run of bytes in one page. Otherwise each token is looked up, by one lane.
class Fetcher {
 public:
  __device__ Fetcher(const Arguments& arguments, const WorkItem& item, int warp) : arguments_(arguments), item_(item) {
    first_tile_ = warp * kWarpTiles;
    step_start_ = item.keys.begin / kStepTokens * kStepTokens;
  }

  struct Pages {
    u32 of_tile[kWarpTiles];
  };

  // Apart from `fetch`, so that the block table's latency can be hidden.
  __device__ Pages look_up(int steps_ahead) const {
    const int* table = arguments_.block_table + item_.sequence * arguments_.table_stride;
    Pages pages;
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i) {
      const int position = lane_position(i) + steps_ahead * kStepTokens;
      const int last_position = CONTIGUOUS ? position + kTileTokens - 1 : position;
      const bool is_wanted = last_position >= item_.keys.begin && position < item_.keys.end;
      pages.of_tile[i] = is_wanted ? table[u32(position) / PAGE_SIZE] : kNoPage;
    }
    return pages;
  }

  __device__ void fetch(SharedMemory& shared, int stage, const Pages& pages) {
    if (step_start_ < item_.keys.end) {
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i) {
        char* tile = shared.stages[stage][first_tile_ + i];
        const char* source = find_source(pages.of_tile[i], lane_position(i));
        if constexpr (CONTIGUOUS)
          copy_run(tile, source, lane_position(i));
        else
          copy_tokens(tile, source);
      }
    }
    step_start_ += kStepTokens;
  }

 private:
  static constexpr int kTileChunks = kTileTokens * Reader::kChunks;

  __device__ i64 values_offset() const { return arguments_.values - arguments_.cache.data; }

  __device__ int lane_position(int tile) const {
    return step_start_ + (first_tile_ + tile) * kTileTokens + (CONTIGUOUS ? 0 : lane_id() % kTileTokens);
  }

  __device__ const char* find_source(u32 page, u32 position) const {
    const PagedCache& cache = arguments_.cache;
    return page < cache.pages ? cache.slot(page, item_.kv_head, position % PAGE_SIZE) : nullptr;
  }

  __device__ void copy_run(char* tile, const char* source, int position) const {
    if (source && position >= item_.keys.begin && position + kTileTokens <= item_.keys.end) {
      char* lane_tile = tile + 16 * lane_id();
      const char* lane_source = source + 16 * lane_id();
#pragma unroll
      for (int first = 0; first < kTileChunks; first += kLanes)
        if (lane_id() < kTileChunks - first) ptx::copy_async(lane_tile + 16 * first, lane_source + 16 * first);
      return;
    }
    const int first_chunk = max(item_.keys.begin - position, 0) * Reader::kChunks;
    const int end_chunk = source ? min(item_.keys.end - position, kTileTokens) * Reader::kChunks : 0;
#pragma unroll 1
    for (int chunk = lane_id(); chunk < kTileChunks; chunk += kLanes) {
      const bool exists = chunk >= first_chunk && chunk < end_chunk;
      ptx::copy_async(tile + 16 * chunk, exists ? source + 16 * chunk : arguments_.cache.data, exists);
    }
  }

  __device__ void copy_tokens(char* tile, const char* lane_source) const {
#pragma unroll 4
    for (int first = 0; first < kTileChunks; first += kLanes) {
      const u32 index = first + lane_id();
      const int token = index / Reader::kChunks;
      const int chunk = index % Reader::kChunks;
      const char* slot = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, u64(lane_source), token));
      const char* source = slot ? slot + Reader::source_offset(chunk, values_offset()) : arguments_.cache.data;
      if (index < kTileChunks) ptx::copy_async(tile + token * Reader::kRowBytes + 16 * chunk, source, slot != nullptr);
    }
  }

  const Arguments& arguments_;
  const WorkItem& item_;
  int first_tile_;
  int step_start_;
};

__device__ void fetch_queries(const Arguments& arguments, const WorkItem& item, SharedMemory& shared) {
  constexpr int kRowChunks = kHeadSize / 8;
  const AttentionOutput& output = arguments.output;
#pragma unroll 1
  for (u32 index = threadIdx.x; index < 8 * kRowTiles * kRowChunks; index += kThreads) {
    const int row = index / kRowChunks;
    const int chunk = index % kRowChunks;
    const bool exists = row < item.rows;
    const u16* source = arguments.queries;
    if (exists) {
      source += output.token(item.first_row + row) * arguments.query_token_stride;
      source += output.query_head(item.kv_head, item.first_row + row) * arguments.query_head_stride + 8 * chunk;
    }
    ptx::copy_async(shared.queries[row] + 16 * chunk, source, exists);
  }
}

// A lane's share of the softmax's running state, for its warp's columns.
struct Sums {
  float maximum[kRowTiles][2];
  float weight_sum[kRowTiles][2];
  float columns[kRowTiles][kColumnTiles][4];

  __device__ static Sums empty() {
    Sums sums{};
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) sums.maximum[r][0] = sums.maximum[r][1] = kNoMaximum;
    return sums;
  }

  __device__ void merge(const Sums& later) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const Rescaling rescaling(maximum[r][which], later.maximum[r][which]);
        maximum[r][which] = rescaling.maximum;
        weight_sum[r][which] = rescaling.add(weight_sum[r][which], later.weight_sum[r][which]);
#pragma unroll
        for (int c = 0; c < kColumnTiles; ++c) {
#pragma unroll
          for (int i = which; i < 4; i += 2) columns[r][c][i] = rescaling.add(columns[r][c][i], later.columns[r][c][i]);
        }
      }
    }
  }

  __device__ void write_partial(const Arguments& arguments, const WorkItem& item, int partial, int warp) const {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        if (lane_row(r, which) >= item.rows) continue;
        PartialRow& out = arguments.partials[i64(partial) * arguments.unit_rows + lane_row(r, which)];
#pragma unroll
        for (int i = 0; i < 2 * kColumnTiles; ++i)
          out.sums[warp * kWarpColumns + lane_line(i)] = columns[r][i / 2][i % 2 * 2 + which];
        if (threadIdx.x < 4) {
          out.maximum = maximum[r][which];
          out.weight_sum = weight_sum[r][which];
        }
      }
    }
  }

  __device__ void write_output(const AttentionOutput& output, const WorkItem& item, int warp) const {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        if (lane_row(r, which) >= item.rows) continue;
        const int row = item.first_row + lane_row(r, which);
        const float normalizer = output.normalizer(item.kv_head, row, maximum[r][which], weight_sum[r][which]);
        u16* out = output.row_data(item.kv_head, row) + warp * kWarpColumns;
#pragma unroll
        for (int i = 0; i < 2 * kColumnTiles; ++i)
          out[lane_line(i)] = output.round(columns[r][i / 2][i % 2 * 2 + which], normalizer);
      }
    }
  }
};

struct TileScores {
  float of_rows[kRowTiles][4];
};

// Scaled to base 2, and minus infinity where the query does not see the key.
__device__ TileScores score_tile(const Arguments& arguments, const WorkItem& item, const SharedMemory& shared,
                                 const Reader& reader, int first_key) {
  const Reader::Columns<false> keys(reader);
  TileScores scores{};
#pragma unroll
  for (int column = 0; column < kHeadSize; column += 32) {
    const Fragments fragments = keys.load(column);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const Words queries = ptx::load_matrices(shared.queries[8 * r + lane_id() % 8] + 2 * column + lane_id() / 8 * 16);
      ptx::mma_16x8x16<false>(scores.of_rows[r], fragments.half[0], queries[0], queries[1]);
      ptx::mma_16x8x16<false>(scores.of_rows[r], fragments.half[1], queries[2], queries[3]);
    }
  }
  float factor = arguments.scale * kLog2E;
  if (arguments.softcap > 0) {
    const float inner_factor = arguments.scale * ptx::reciprocal(arguments.softcap);
    factor = arguments.softcap * kLog2E;
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i) scores.of_rows[i / 4][i % 4] = precise_tanh(scores.of_rows[i / 4][i % 4] * inner_factor);
  }
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A key is seen by a run of rows that starts with its own token's.
      const int first_seeing_row = (first_key + lane_line(i / 2) - item.position_offset) * arguments.output.group;
      const bool is_seen = u32(item.first_row + lane_row(r, i % 2) - first_seeing_row) < arguments.window_rows;
      scores.of_rows[r][i] = is_seen ? scores.of_rows[r][i] * factor : __uint_as_float(0xff800000);
    }
  }
  return scores;
}

__device__ void publish_maxima(SharedMemory& shared, const TileScores (&scores)[kWarpTiles], int warp) {
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    float maxima[2] = {kNoMaximum, kNoMaximum};
#pragma unroll
    for (int i = 0; i < 4 * kWarpTiles; ++i) maxima[i % 2] = fmaxf(maxima[i % 2], scores[i / 4].of_rows[r][i % 4]);
    // After the first exchange, each half of the warp reduces one of the two rows.
    const int which = lane_id() / 16;
    float maximum = which ? maxima[1] : maxima[0];
    maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, which ? maxima[0] : maxima[1], 16));
    maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 8));
    maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 4));
    if (lane_id() % 16 < 4) shared.maxima[r][lane_row(0, which)][warp] = maximum;
  }
}

__device__ void raise_maxima(const SharedMemory& shared, Sums& sums) {
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float maximum = sums.maximum[r][which];
#pragma unroll
      for (int warp = 0; warp < kScoringWarps; ++warp) maximum = fmaxf(maximum, shared.maxima[r][lane_row(0, which)][warp]);
      const float factor = ptx::power_of_two(sums.maximum[r][which] - maximum);
      sums.maximum[r][which] = maximum;
      sums.weight_sum[r][which] *= factor;
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) sums.columns[r][i / 2][i % 2 * 2 + which] *= factor;
    }
  }
}

__device__ void publish_weights(SharedMemory& shared, const TileScores& scores, const Sums& sums, int tile) {
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float first = ptx::power_of_two(scores.of_rows[r][2 * line] - sums.maximum[r][0]);
      const float second = ptx::power_of_two(scores.of_rows[r][2 * line + 1] - sums.maximum[r][1]);
      shared.weights[r][tile * kTileTokens + lane_line(line)][lane_id() % 4] = ptx::round_to_bf16_pair(first, second);
    }
  }
}

struct StepValues {
  Words operands[kTiles][kColumnTiles];
};

__device__ StepValues load_values(SharedMemory& shared, int stage, int warp) {
  StepValues values;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const Reader::Columns<true> columns(shared.reader(stage, tile));
#pragma unroll
    for (int c = 0; c < kColumnTiles; c += 2) {
      const Fragments fragments = columns.load(warp * kWarpColumns + 16 * c);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Words& matrices = fragments.half[half];
        values.operands[tile][c + half] = {{matrices[0], matrices[2], matrices[1], matrices[3]}};
      }
    }
  }
  return values;
}

// The weights are summed as they were rounded, by a product with ones, so every warp has their sum.
__device__ void accumulate(const SharedMemory& shared, const StepValues& values, Sums& sums) {
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    float weight_sums[4] = {sums.weight_sum[r][0], sums.weight_sum[r][1], 0, 0};
#pragma unroll
    for (int first_tile = 0; first_tile < kTiles; first_tile += 2) {
      const Words weights = ptx::load_matrices<true>(shared.weights[r][first_tile * kTileTokens + lane_id()]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::mma_16x8x16<false>(weight_sums, {{kOnes, kOnes, kOnes, kOnes}}, weights[2 * i], weights[2 * i + 1]);
#pragma unroll
        for (int c = 0; c < kColumnTiles; ++c)
          ptx::mma_16x8x16<false>(sums.columns[r][c], values.operands[first_tile + i][c], weights[2 * i], weights[2 * i + 1]);
      }
    }
    sums.weight_sum[r][0] = weight_sums[0];
    sums.weight_sum[r][1] = weight_sums[1];
  }
}

__device__ __forceinline__ void attend(const Arguments& arguments, const WorkItem& item) {
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(ptx::shared_memory());
  const int warp = warp_id();
  const bool is_scoring = kScoringWarps == WARPS || warp < kScoringWarps;

  Fetcher fetcher(arguments, item, warp);
  Fetcher::Pages first_pages[kStages];
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) first_pages[stage] = fetcher.look_up(stage);
  ptx::wait_for_previous_kernel();

  fetch_queries(arguments, item, shared);
  ptx::commit_copies();
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    if (is_scoring) fetcher.fetch(shared, stage, first_pages[stage]);
    ptx::commit_copies();
  }
  ptx::wait_for_copies<kStages>();
  __syncthreads();

  // The largest block has no registers for a second set of sums, which it needs only once a span. An index that the
  // compiler cannot foresee puts them on the stack: threadIdx.y is zero.
  Sums storage[2];
  Sums& merged = storage[kRowTiles * kColumnTiles > 8 ? threadIdx.y : 0];
  merged = Sums::empty();
  int partial = item.first_partial;
  int stage = 0;
  int position = item.keys.begin / kStepTokens * kStepTokens;
#pragma unroll 1
  while (position < item.keys.end) {
    const int end = min(span_end(position, arguments.window), item.keys.end);
    Sums span = Sums::empty();
#pragma unroll 1
    for (; position < end; position += kStepTokens) {
      Fetcher::Pages next_pages;
      TileScores scores[kWarpTiles];
      if (is_scoring) {
        next_pages = fetcher.look_up(0);
        ptx::wait_for_copies<kStages - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kWarpTiles; ++i) {
          const int tile = warp * kWarpTiles + i;
          const Reader reader = shared.reader(stage, tile);
          reader.prepare(arguments.pool);
          scores[i] = score_tile(arguments, item, shared, reader, position + tile * kTileTokens);
        }
        publish_maxima(shared, scores, warp);
      }
      __syncthreads();

      raise_maxima(shared, span);
      if (is_scoring) {
#pragma unroll
        for (int i = 0; i < kWarpTiles; ++i) publish_weights(shared, scores[i], span, warp * kWarpTiles + i);
      }
      const StepValues values = load_values(shared, stage, warp);
      __syncthreads();

      if (is_scoring) {
        fetcher.fetch(shared, stage, next_pages);
        ptx::commit_copies();
      }
      accumulate(shared, values, span);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    if (item.result == Result::kSpanPartials)
      span.write_partial(arguments, item, partial++, warp);
    else
      merged.merge(span);
  }
  if (item.result == Result::kOnePartial) merged.write_partial(arguments, item, partial, warp);
  if (item.result == Result::kOutput) merged.write_output(arguments.output, item, warp);
}

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
paged_attention(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  WorkItem item = arguments.schedule.first_items[blockIdx.x];
  const Range later_items = item.later_items;
#pragma unroll 1
  for (int next = later_items.begin; item.result != Result::kNone; ++next) {
    // The schedule may have been made for more tokens or sequences than this call has.
    item.rows = min(item.rows, arguments.output.tokens * arguments.output.group - item.first_row);
    if (item.sequence >= arguments.table_rows) item.keys = {};
    if (next < later_items.end) ptx::prefetch_to_l2(arguments.schedule.items + next);
    attend(arguments, item);
    if (next == later_items.end) break;
    item = arguments.schedule.items[next];
  }
  // Even with no work, this kernel must not end before the previous one.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}
