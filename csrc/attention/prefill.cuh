// What the two prefill kernels share: their tiles of queries, and a warp's softmax in the order of softmax.cuh.
//
// A row is a query token and one of the query heads that share a KV head. A tile is kQueryRows rows of one sequence,
// and a warp takes 16 of them. Its queries and two sets of sums, the span's and the merged ones, stay in registers.
// That leaves room for 128 columns of the values, so a wider head takes several tiles, which repeat its scores.
#pragma once

#include "boxes.cuh"
#include "elements.cuh"
#include "softmax.cuh"

namespace kernel_routes {

using PrefillElement = Choose<FP16, Fp16, Bf16>;

constexpr int kQueryRows = 128;
constexpr int kQueryWarps = kQueryRows / kTileRows;
constexpr int kValueColumns = HEAD_SIZE < 128 ? HEAD_SIZE : 128;
constexpr int kColumnParts = HEAD_SIZE / kValueColumns;
constexpr u32 kPairOfOnes = FP16 ? 0x3c003c00 : 0x3f803f80;

// [tokens, heads, head size]
struct Heads {
  const u16* data;
  i64 token_stride;
  i64 head_stride;

  __device__ const u16* row(int token, int head) const { return data + token * token_stride + head * head_stride; }
};

struct PrefillBatch {
  AttentionOutput output;
  i64 output_token_stride;
  float* logsumexp;  // [query heads, tokens]
  Heads queries;
  const int* query_starts;
  const int* key_starts;
  const int* first_positions;  // Of each sequence's first key. Null for zeros.
  int sequences;
  int key_tokens;
  int row_tiles;      // Of one KV head, with a spare one for each sequence.
  int section_heads;  // KV heads whose tiles run together, and so share L2.
  int tiles;
  int window;
  float scale;
  float softcap;
};

// Positions count from the start of the tile's sequence, and rows and tokens from the start of the batch.
struct QueryTile {
  int kv_head;
  int first_column;
  Range rows;
  Range sequence_keys;  // The positions of the keys that are given.
  Range steps;          // From the first step that any row sees, to the last key that any row sees.
  Range common_keys;    // Those that every row sees.
  int query_offset;     // A query's position, less its token.
  int key_offset;       // The same for a key.

  __device__ bool is_empty() const { return rows.begin >= rows.end; }
};

__device__ inline int clamp(int value, int low, int high) { return min(max(value, low), high); }

// Sequence i's tiles are numbered from here. The gaps that this leaves save a prefix sum.
__device__ inline int first_row_tile(const PrefillBatch& batch, int sequence) {
  return clamp(batch.query_starts[sequence], 0, batch.output.tokens) * batch.output.group / kQueryRows + sequence;
}

__device__ inline int sequence_of(const PrefillBatch& batch, int row_tile) {
  Range candidates = {0, batch.sequences};
  while (candidates.end - candidates.begin > 1) {
    const int middle = (candidates.begin + candidates.end) / 2;
    if (first_row_tile(batch, middle) <= row_tile)
      candidates.begin = middle;
    else
      candidates.end = middle;
  }
  return candidates.begin;
}

__device__ inline Range tokens_of(const int* starts, int sequence, int tokens) {
  const int begin = clamp(starts[sequence], 0, tokens);
  return {begin, clamp(starts[sequence + 1], begin, tokens)};
}

// Within a section, the tiles with the most keys come first, so that short ones fill the gaps at the end.
__device__ inline void find_tile(const PrefillBatch& batch, u32 number, QueryTile& tile) {
  tile.first_column = number % kColumnParts * kValueColumns;
  const u32 head_in_section = number / kColumnParts % batch.section_heads;
  const u32 place = number / kColumnParts / batch.section_heads;
  tile.kv_head = place / batch.row_tiles * batch.section_heads + head_in_section;
  const int row_tile = batch.row_tiles - 1 - place % batch.row_tiles;

  const int sequence = sequence_of(batch, row_tile);
  const Range queries = tokens_of(batch.query_starts, sequence, batch.output.tokens);
  const Range keys = tokens_of(batch.key_starts, sequence, batch.key_tokens);
  const int first_position = batch.first_positions ? clamp(batch.first_positions[sequence], 0, 1 << 30) : 0;
  tile.sequence_keys = {first_position, first_position + keys.end - keys.begin};
  tile.key_offset = first_position - keys.begin;
  tile.query_offset = tile.sequence_keys.end - queries.end;

  const int tile_in_sequence = row_tile - first_row_tile(batch, sequence);
  tile.rows.begin = queries.begin * batch.output.group + tile_in_sequence * kQueryRows;
  tile.rows.end = min(tile.rows.begin + kQueryRows, queries.end * batch.output.group);
  if (tile_in_sequence < 0) tile.rows = {};

  const int first_query = batch.output.token(tile.rows.begin) + tile.query_offset;
  const int last_query = batch.output.token(tile.rows.end - 1) + tile.query_offset;
  const int first_key = max(max(first_query, 0) - batch.window + 1, first_position);
  tile.steps = {first_key / kStepTokens * kStepTokens, last_query + 1};
  tile.common_keys = {max(max(last_query, 0) - batch.window + 1, first_position), first_query + 1};
}

// Rows are an odd number of 16-byte chunks long, which keeps ldmatrix free of bank conflicts.
struct alignas(16) SharedQueries {
  char rows[kQueryRows][2 * HEAD_SIZE + 16];
};

// Starts to copy 32 of the tile's rows. Those that do not exist read as zeros.
__device__ inline void fetch_queries(const PrefillBatch& batch, const QueryTile& tile, SharedQueries& shared, int first_row) {
  constexpr int kRowChunks = HEAD_SIZE / kChunkValues;
  const int lane_row = min(tile.rows.begin + first_row + lane_id(), tile.rows.end - 1);
  const u16* lane_source = batch.queries.row(batch.output.token(lane_row), batch.output.query_head(tile.kv_head, lane_row));
  const int chunk = lane_id() % kRowChunks;
#pragma unroll 4
  for (int row = lane_id() / kRowChunks; row < kLanes; row += kLanes / kRowChunks) {
    const u16* source = reinterpret_cast<const u16*>(__shfl_sync(kAllLanes, u64(lane_source), row));
    const bool exists = tile.rows.begin + first_row + row < tile.rows.end;
    ptx::copy_async(shared.rows[first_row + row] + 16 * chunk, source + kChunkValues * chunk, exists);
  }
}

// 64 columns of one step's keys or values.
struct alignas(8 * kLineBytes) StepBox {
  char bytes[kStepTokens * kLineBytes];
};

// A few of a warp's merged sums wait here from one span's end to the next, or its registers would spill.
struct ParkedSums {
  static constexpr int kCount = 16;
  Words of_lane[kCount / 4][kLanes];
};

// One warp's 16 rows. Of every 8 keys or columns, a lane holds two for each of two rows, as an mma leaves them.
class QueryWarp {
 public:
  static constexpr int kScores = kStepTokens / 2;
  static constexpr int kColumnSums = kValueColumns / 2;

  // The kernel multiplies these: scores = queries * keys, and sums += weights * values.
  Words queries[HEAD_SIZE / kStepColumns];
  float scores[kScores];
  Words weights[kStepTokens / kStepColumns];
  float sums[kColumnSums + 4];  // The last 8 columns of the values are ones, which sums the weights.

  __device__ QueryWarp(const PrefillBatch& batch, const QueryTile& tile, const SharedQueries& shared, ParkedSums& parked, int warp)
      : batch_(batch), tile_(tile), parked_(parked), warp_(warp) {
    const char* row = shared.rows[warp * kTileRows + lane_id() % kTileRows] + lane_id() / kTileRows * 16;
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / kStepColumns; ++i) queries[i] = ptx::load_matrices(row + 2 * kStepColumns * i);
    span_end_ = span_end(tile.steps.begin, batch.window);
    clear_sums();
    park_merged();
  }

  // Turns the scores of the step at `position` into weights, in place. It leaves `sums` and `weights` alone,
  // so the previous step's values may still be being summed.
  __device__ void weigh_scores(int position) {
    scale_scores();
    if (position < tile_.common_keys.begin || position + kStepTokens > tile_.common_keys.end) mask_scores(position);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float maximum = starts_span(position) ? kNoMaximum : maximum_[which];
#pragma unroll
      for (int i = 2 * which; i < kScores; i += 4) maximum = fmaxf(maximum, fmaxf(scores[i], scores[i + 1]));
      maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 1));
      next_maximum_[which] = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 2));
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = ptx::power_of_two(scores[i] - next_maximum_[row_of(i)]);
  }

  __device__ bool starts_span(int position) const { return position == span_end_; }

  // Before a step's values are summed, one of these two, and then `round_weights`. After this one, sums start from zero.
  __device__ void start_span(int position) {
    merge_span();
    park_merged();
    span_end_ = span_end(position, batch_.window);
  }

  __device__ void rescale_sums() {
    float factors[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) factors[which] = ptx::power_of_two(maximum_[which] - next_maximum_[which]);
#pragma unroll
    for (int i = 0; i < kColumnSums + 4; ++i) sums[i] *= factors[row_of(i)];
  }

  __device__ void round_weights() {
    maximum_[0] = next_maximum_[0];
    maximum_[1] = next_maximum_[1];
#pragma unroll
    for (int i = 0; i < kScores; i += 2) weights[i / 8][i % 8 / 2] = PrefillElement::round_pair(scores[i], scores[i + 1]);
  }

  __device__ void clear_sums() {
#pragma unroll
    for (int i = 0; i < kColumnSums + 4; ++i) sums[i] = 0;
  }

  __device__ void write_output() {
    merge_span();
#pragma unroll
    for (int which = 0; which < 2; ++which) write_row(which);
  }

 private:
  __device__ static constexpr int row_of(int index) { return index / 2 % 2; }
  __device__ int batch_row(int which) const { return tile_.rows.begin + warp_ * kTileRows + 8 * which + lane_id() / 4; }

  __device__ void scale_scores() {
    float factor = batch_.scale * kLog2E;
    if constexpr (SOFTCAP) {
      const float inner_factor = batch_.scale * ptx::reciprocal(batch_.softcap);
      factor = batch_.softcap * kLog2E;
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] = precise_tanh(scores[i] * inner_factor);
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] *= factor;
  }

  __device__ void mask_scores(int position) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int query = batch_.output.token(batch_row(which)) + tile_.query_offset;
      const u32 seen_keys = clamp(query + 1 - tile_.sequence_keys.begin, 0, batch_.window);
      const int first_distance = query - position - lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const bool is_seen = u32(first_distance - i / 4 * 8 - i % 2) < seen_keys;
        if (row_of(i) == which && !is_seen) scores[i] = __uint_as_float(0xff800000);
      }
    }
  }

  __device__ void park_merged() {
#pragma unroll
    for (int i = 0; i < ParkedSums::kCount; ++i) parked_.of_lane[i / 4][lane_id()][i % 4] = __float_as_uint(merged_[i]);
  }

  __device__ void merge_span() {
#pragma unroll
    for (int i = 0; i < ParkedSums::kCount; ++i) merged_[i] = __uint_as_float(parked_.of_lane[i / 4][lane_id()][i % 4]);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Rescaling rescaling(merged_maximum_[which], maximum_[which]);
      merged_maximum_[which] = rescaling.maximum;
      merged_weight_sum_[which] = rescaling.add(merged_weight_sum_[which], sums[kColumnSums + 2 * which]);
#pragma unroll
      for (int i = 0; i < kColumnSums; ++i)
        if (row_of(i) == which) merged_[i] = rescaling.add(merged_[i], sums[i]);
    }
  }

  // Neighbouring lanes trade pairs, so that a row's four lanes write 32 adjacent bytes.
  __device__ void write_row(int which) const {
    const AttentionOutput& output = batch_.output;
    const bool exists = batch_row(which) < tile_.rows.end;
    const int row = min(batch_row(which), tile_.rows.end - 1);
    const float maximum = merged_maximum_[which];
    const float weight_sum = merged_weight_sum_[which];
    const float normalizer = output.normalizer(tile_.kv_head, row, maximum, weight_sum);
    const auto rounded_pair = [&](int i) {
      return PrefillElement::round_pair(merged_[i] * normalizer + 0.0f, merged_[i + 1] * normalizer + 0.0f);
    };
    const bool is_odd = lane_id() % 2;
    const int token = output.token(row);
    const int head = output.query_head(tile_.kv_head, row);
    u16* out = output.data + token * batch_.output_token_stride + head * HEAD_SIZE;
    out += tile_.first_column + 8 * is_odd + lane_id() % 4 / 2 * 4;
#pragma unroll
    for (int i = 2 * which; i < kColumnSums; i += 8) {
      const u32 left = rounded_pair(i);
      const u32 right = rounded_pair(i + 4);
      const u32 traded = __shfl_sync(kAllLanes, is_odd ? left : right, lane_id() ^ 1);
      const u64 four = is_odd ? traded | u64(right) << 32 : left | u64(traded) << 32;
      if (exists) *reinterpret_cast<u64*>(out + i / 8 * 16) = four;
    }
    if (exists && tile_.first_column == 0 && lane_id() % 4 == 0)
      batch_.logsumexp[i64(head) * output.tokens + token] = (maximum + log2f(weight_sum)) * (1 / kLog2E);
  }

  const PrefillBatch& batch_;
  const QueryTile& tile_;
  ParkedSums& parked_;
  int warp_;
  int span_end_;
  float maximum_[2] = {kNoMaximum, kNoMaximum};  // The one that `sums` are relative to.
  float next_maximum_[2];
  float merged_[kColumnSums] = {};
  float merged_maximum_[2] = {kNoMaximum, kNoMaximum};
  float merged_weight_sum_[2] = {};
};

}  // namespace kernel_routes
