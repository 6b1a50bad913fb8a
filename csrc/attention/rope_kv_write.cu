// All that lies between the QKV GEMM and attention: each head's RMSNorm of q and k, their RoPE, both in place,
// and the cache write. The bits are those of rms_norm.cu, rope.cu and kv_write.cu, run one after the other.
//
// A group of lanes takes a key and its value, or else two heads of queries. The keys' blocks come first, since they take longer.
#include "elements.cuh"
#include "kv_writer.cuh"

using namespace kernel_routes;

using Angle = Choose<FP32_TABLE, float, u16>;

struct Arguments {
  Destination destination;
  Heads queries;
  Heads keys;
  Heads values;
  const i64* positions;
  const Angle* table;  // Dense. A position's row holds cosines, then sines.
  const Words* query_weight;
  const Words* key_weight;
  u32 table_rows;
  u32 rotary_size;  // How many of a head's first values turn.
  u32 tokens;
  u32 query_heads;
  u32 key_blocks;
  u32 lets_next_start_early;  // While the previous kernel still runs.
  float eps;
  float weight_offset;
};

__device__ float widen(u16 bits) { return Bf16::widen(bits); }
__device__ float widen(float value) { return value; }
__device__ float widen(const Words& chunk, int i) { return __uint_as_float(i % 2 ? chunk[i / 2] & 0xffff0000 : chunk[i / 2] << 16); }

template <class Value>
__device__ Words rounded_chunk(Value value) {
  Words chunk;
#pragma unroll
  for (int i = 0; i < kChunkValues; i += 2) chunk[i / 2] = Bf16::round_pair(value(i), value(i + 1));
  return chunk;
}

template <int kRows>
__device__ void normalize(const Arguments& arguments, Words (&rows)[kRows], const Words& weight) {
  float squares[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) squares[row] += widen(rows[row], i) * widen(rows[row], i);
#pragma unroll
    for (int distance = 1; distance < kGroupLanes; distance *= 2) squares[row] += __shfl_xor_sync(kAllLanes, squares[row], distance);
  }
  // The lanes share the rows out, so that one root and one division serve them all.
  const float mine = lane_id() % kRows ? squares[kRows - 1] : squares[0];
  const float my_scale = 1 / sqrtf(mine / kHeadSize + arguments.eps);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float scale = kRows == 1 ? my_scale : __shfl_sync(kAllLanes, my_scale, lane_id() / kRows * kRows + row);
    const Words x = rows[row];
    rows[row] = rounded_chunk([&](int i) { return widen(x, i) * scale * (widen(weight, i) + arguments.weight_offset); });
  }
}

// A lane's part in one token's RoPE.
struct Rotation {
  static constexpr int kAngles = INTERLEAVED ? kChunkValues / 2 : kChunkValues;
  struct alignas(kAngles * sizeof(Angle) < 16 ? 8 : 16) Angles {
    Angle values[kAngles];
  };

  int half_lanes;  // How many lanes hold half of what turns.
  bool is_in_table;
  Angles cosines;
  Angles sines;

  __device__ explicit Rotation(const Arguments& arguments) : half_lanes(arguments.rotary_size / (2 * kChunkValues)) {}

  __device__ bool turns() const { return lane_in_group() < 2 * half_lanes; }
  __device__ bool is_second_half() const { return lane_in_group() >= half_lanes; }

  // A lane that has no angles reads the first ones.
  __device__ const Angles* find_cosines(const Arguments& arguments, u64 position) const {
    const u32 row = position < arguments.table_rows ? position : 0;
    const int place = !INTERLEAVED && is_second_half() ? lane_in_group() - half_lanes : lane_in_group();
    return reinterpret_cast<const Angles*>(arguments.table + u64(row) * arguments.rotary_size) + (turns() ? place : 0);
  }

  __device__ int distance_to_sines() const { return half_lanes * kChunkValues / kAngles; }

  __device__ void prefetch(const Arguments& arguments, u32 token) const {
    const Angles* angles = find_cosines(arguments, guess(arguments.positions + token));
    ptx::prefetch_to_l2(angles);
    ptx::prefetch_to_l2(angles + distance_to_sines());
  }

  __device__ void load(const Arguments& arguments, u64 position) {
    const Angles* angles = find_cosines(arguments, position);
    is_in_table = position < arguments.table_rows;
    cosines = angles[0];
    sines = angles[distance_to_sines()];
  }

  __device__ Words apply(const Words& x) const {
    Words partner = x;
    if constexpr (!INTERLEAVED) {
      const int other_lane = lane_id() + (is_second_half() ? -half_lanes : half_lanes);
      const u32 signs = is_second_half() ? 0 : 0x80008000;
#pragma unroll
      for (int i = 0; i < 4; ++i) partner[i] = __shfl_sync(kAllLanes, x[i], other_lane & (kLanes - 1)) ^ signs;
    }
    const Words turned = rounded_chunk([&](int i) {
      const int angle = INTERLEAVED ? i / 2 : i;
      const float other = !INTERLEAVED ? widen(partner, i) : i % 2 ? widen(x, i - 1) : -widen(x, i + 1);
      return widen(x, i) * widen(cosines.values[angle]) + other * widen(sines.values[angle]);
    });
    constexpr u32 kNans = 0x7fff7fff;
    if (!turns()) return x;
    return is_in_table ? turned : Words{{kNans, kNans, kNans, kNans}};
  }
};

// Which of a token's tasks a group has. A spare group works on the first token, but stores nothing.
struct Task {
  bool exists;
  u32 token;
  u32 number;

  __device__ Task(const Arguments& arguments, u32 block, u32 tasks_per_token) {
    const u32 index = block * kBlockGroups + threadIdx.x / kGroupLanes;
    exists = index / tasks_per_token < arguments.tokens;
    token = exists ? index / tasks_per_token : 0;
    number = index % tasks_per_token;
  }
};

__device__ Words load_if(bool exists, const Words* chunk) { return exists ? *chunk : Words{}; }

__device__ void rotate_key_and_write(const Arguments& arguments) {
  const Destination& destination = arguments.destination;
  const Task task(arguments, blockIdx.x, destination.cache.heads);
  const u32 head = task.number;
  Words* key_chunk = arguments.keys.chunk(task.token, head);
  Rotation rotation(arguments);
  if (task.token < kPrefetchedTokens) {
    if (NORMS) ptx::prefetch_to_l2(arguments.key_weight + lane_in_group());
    rotation.prefetch(arguments, task.token);
    destination.prefetch(task.token, head);
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const i64 position = arguments.positions[task.token];
  const i64 slot_number = destination.slot_mapping[task.token];
  Words key[1] = {load_if(task.exists, key_chunk)};
  const Words value = load_if(task.exists, arguments.values.chunk(task.token, head));
  const Words weight = load_if(NORMS, arguments.key_weight + lane_in_group());
  rotation.load(arguments, position);
  const SlotWriter writer(task.exists ? destination.find_slot(slot_number, head) : nullptr);

  if (NORMS) normalize(arguments, key, weight);
  const Words rotated = rotation.apply(key[0]);
  if (task.exists) *key_chunk = rotated;
  destination.store(writer, rotated, value);
}

__device__ void rotate_queries(const Arguments& arguments) {
  const Task task(arguments, blockIdx.x - arguments.key_blocks, ceil_div(arguments.query_heads, 2));
  const u32 head = 2 * task.number;
  const bool exists[2] = {task.exists, task.exists && head + 1 < arguments.query_heads};
  Words* chunks[2] = {arguments.queries.chunk(task.token, head), arguments.queries.chunk(task.token, head + 1)};
  Rotation rotation(arguments);
  if (NORMS && task.token == 0) ptx::prefetch_to_l2(arguments.query_weight + lane_in_group());
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const i64 position = arguments.positions[task.token];
  Words queries[2] = {load_if(exists[0], chunks[0]), load_if(exists[1], chunks[1])};
  const Words weight = load_if(NORMS, arguments.query_weight + lane_in_group());
  rotation.load(arguments, position);

  if (NORMS) normalize(arguments, queries, weight);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Words rotated = rotation.apply(queries[i]);
    if (exists[i]) *chunks[i] = rotated;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) rope_kv_write(const __grid_constant__ Arguments arguments) {
  if (arguments.lets_next_start_early) ptx::let_next_kernel_start();
  if (blockIdx.x < arguments.key_blocks)
    rotate_key_and_write(arguments);
  else
    rotate_queries(arguments);
}
