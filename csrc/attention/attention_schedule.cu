// Shares a batch out among the blocks of paged_attention.cu, as schedule.cuh describes. It is one block.
#include "schedule.cuh"
#include "softmax.cuh"

using namespace kernel_routes;

struct Arguments {
  Schedule schedule;
  const int* query_starts;
  const int* lengths;
  int sequences;
  int kv_heads;
  int group;
  int unit_rows;
  int max_query_length;
  int max_length;
  int window;
  int blocks;
  int partials_per_block;
};

constexpr int kUnitCost = 1;  // In steps: what it takes to start a unit and to write its result.
constexpr int kMinShare = kShortestSpan / kStepTokens;

// An amount of work, or a place in the line of all units.
struct Work {
  u32 units;
  u32 cost;

  __device__ void add(const Work& other) {
    units += other.units;
    cost += other.cost;
  }
};

struct BlockItems {
  int first;
  int last;
};

struct SharedMemory {
  u32 partials;
  u32 merges;
  Work of_warps[THREADS / kLanes];
  BlockItems of_blocks[MAX_BLOCKS];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

__device__ int steps_in(Range keys) { return ceil_div(keys.end, kStepTokens) - keys.begin / kStepTokens; }
__device__ Work work_of(const WorkItem& unit) { return {1, u32(kUnitCost + steps_in(unit.keys))}; }

__device__ bool is_within_limits(const Arguments& arguments, int sequence) {
  const int query_start = arguments.query_starts[sequence];
  const u32 query_length = arguments.query_starts[sequence + 1] - query_start;
  const u32 length = arguments.lengths[sequence];
  return query_start >= 0 && query_length <= arguments.max_query_length && length <= arguments.max_length;
}

// Each sequence has numbers for as many units as the longest query would need. The result has no rows if this one is spare.
__device__ WorkItem describe_unit(const Arguments& arguments, int number, int units_per_head) {
  WorkItem unit{Result::kOutput};
  unit.sequence = number / units_per_head / arguments.kv_heads;
  unit.kv_head = number / units_per_head % arguments.kv_heads;
  if (!is_within_limits(arguments, unit.sequence)) return unit;
  const int query_start = arguments.query_starts[unit.sequence];
  const int query_end = arguments.query_starts[unit.sequence + 1];
  unit.first_row = query_start * arguments.group + number % units_per_head * arguments.unit_rows;
  unit.rows = min(arguments.unit_rows, query_end * arguments.group - unit.first_row);
  unit.position_offset = arguments.lengths[unit.sequence] - query_end;
  const int first_position = unit.first_row / arguments.group + unit.position_offset;
  const int last_position = (unit.first_row + unit.rows - 1) / arguments.group + unit.position_offset;
  unit.keys.begin = max(first_position + 1, arguments.window) - arguments.window;
  unit.keys.end = max(last_position + 1, 0);
  return unit;
}

// Blocks that divide the units evenly split sequences of one length the least. That is worth leaving a few idle.
__device__ int blocks_to_use(int blocks, int units) {
  const int even = units <= blocks ? blocks / units * units : ceil_div(units, ceil_div(units, blocks));
  return 8 * even >= 7 * blocks ? even : blocks;
}

__device__ int count_spans(Range keys, int window) { return span_number(keys.end - 1, window) - span_number(keys.begin, window) + 1; }

// Where a unit lies among the blocks' shares. A span goes to the block whose share holds its middle.
struct Placement {
  const Arguments& arguments;
  Range keys;
  u32 cost_before;
  float blocks_per_step;

  __device__ int block_of_span(int position) const {
    const int end = min(span_end(position, arguments.window), keys.end);
    const u32 cost_at_start = position == keys.begin ? 0 : kUnitCost + steps_in({keys.begin, position});
    const u32 cost_at_end = kUnitCost + steps_in({keys.begin, end});
    const float middle = float(2ull * cost_before + cost_at_start + cost_at_end) * 0.5f;
    return min(int(middle * blocks_per_step), arguments.blocks - 1);
  }

  // The boundary between spans that is nearest to the end of the block's share, or the earlier of two as near.
  __device__ int end_in_block(int block, int position) const {
    const float steps = float(block + 1) * ptx::reciprocal(blocks_per_step) - float(cost_before + kUnitCost);
    if (steps >= steps_in(keys)) return keys.end;
    const int share_end = max(keys.begin / kStepTokens * kStepTokens + int(steps * kStepTokens) - 2, position);
    const int length = span_length(share_end, arguments.window);
    const int nearest = (share_end + length / 2) & -length;
    return min(max(nearest, span_end(position, arguments.window)), keys.end);
  }

  // Each further block that a unit reaches brings it scratch for so many partials. The first block takes the spans
  // that would need more.
  __device__ int first_cut(int first_block, int position) const {
    const int last_span = (keys.end - 1) & -span_length(keys.end - 1, arguments.window);
    const int allowed = (block_of_span(last_span) - first_block) * arguments.partials_per_block;
    int excess = 1 + count_spans({position, keys.end}, arguments.window) - allowed;
    for (; position < keys.end && (excess > 0 || block_of_span(position) == first_block); --excess)
      position = span_end(position, arguments.window);
    return min(position, keys.end);
  }
};

// Cuts a unit into items.
__device__ void place_unit(const Arguments& arguments, const WorkItem& unit, Work before, float blocks_per_step, SharedMemory& shared) {
  const Schedule& schedule = arguments.schedule;
  const Placement placement{arguments, unit.keys, before.cost, blocks_per_step};
  const auto emit = [&](const WorkItem& item, int block) {
    const int index = before.units + block;  // Each item has a later unit or a later block than the one before it.
    schedule.items[index] = item;
    atomicMin(&shared.of_blocks[block].first, index);
    atomicMax(&shared.of_blocks[block].last, index);
  };

  WorkItem item = unit;
  int item_block = placement.block_of_span(unit.keys.begin);
  item.keys.end = placement.end_in_block(item_block, unit.keys.begin);
  if (item.keys.end < unit.keys.end) item.keys.end = placement.first_cut(item_block, item.keys.end);
  if (item.keys.end < unit.keys.end) {
    const int partials = 1 + count_spans({item.keys.end, unit.keys.end}, arguments.window);
    item.result = Result::kOnePartial;
    item.first_partial = atomicAdd(&shared.partials, u32(partials));
    const Range all_partials{item.first_partial, item.first_partial + partials};
    schedule.merges[atomicAdd(&shared.merges, 1u)] = {unit.kv_head, unit.first_row, unit.rows, all_partials};
  }
  while (item.keys.end < unit.keys.end) {
    const int position = item.keys.end;
    const int block = placement.block_of_span(position);
    if (block != item_block) {
      emit(item, item_block);
      item.first_partial += item.result == Result::kOnePartial ? 1 : count_spans(item.keys, arguments.window);
      item.result = Result::kSpanPartials;
      item.keys.begin = position;
      item_block = block;
    }
    item.keys.end = placement.end_in_block(block, position);
  }
  emit(item, item_block);
}

// Returns the work of the threads before this one, and adds up everyone's.
__device__ Work scan(Work mine, SharedMemory& shared, Work& total) {
  Work sum = mine;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Work earlier{__shfl_up_sync(kAllLanes, sum.units, distance), __shfl_up_sync(kAllLanes, sum.cost, distance)};
    if (lane_id() >= distance) sum.add(earlier);
  }
  if (lane_id() == kLanes - 1) shared.of_warps[threadIdx.x / kLanes] = sum;
  __syncthreads();
  Work before{sum.units - mine.units, sum.cost - mine.cost};
#pragma unroll
  for (int warp = 0; warp < THREADS / kLanes; ++warp) {
    total.add(shared.of_warps[warp]);
    if (warp < threadIdx.x / kLanes) before.add(shared.of_warps[warp]);
  }
  return before;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_schedule(const __grid_constant__ Arguments arguments) {
  const Schedule& schedule = arguments.schedule;
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(ptx::shared_memory());
  const int units_per_head = ceil_div(arguments.max_query_length * arguments.group, arguments.unit_rows);
  const int unit_numbers = arguments.sequences * arguments.kv_heads * units_per_head;
  const int numbers_per_thread = ceil_div(unit_numbers, THREADS);
  const int first_number = threadIdx.x * numbers_per_thread;
  const int end_number = min(first_number + numbers_per_thread, unit_numbers);
  if (threadIdx.x == 0) shared.partials = shared.merges = 0;
  for (int block = threadIdx.x; block < arguments.blocks; block += THREADS) shared.of_blocks[block] = {0x7fffffff, -1};
  ptx::wait_for_previous_kernel();

  Work mine{};
  for (int number = first_number; number < end_number; ++number) {
    const WorkItem unit = describe_unit(arguments, number, units_per_head);
    if (unit.rows > 0) mine.add(work_of(unit));
  }
  for (int sequence = threadIdx.x; sequence < arguments.sequences; sequence += THREADS)
    if (!is_within_limits(arguments, sequence)) atomicAdd(&schedule.counters->rejected_sequences, 1u);
  Work total{};
  Work before = scan(mine, shared, total);

  if (mine.units > 0) {
    const float blocks_per_step = fminf(float(blocks_to_use(arguments.blocks, total.units)) / float(total.cost), 1.0f / kMinShare);
    for (int number = first_number; number < end_number; ++number) {
      const WorkItem unit = describe_unit(arguments, number, units_per_head);
      if (unit.rows <= 0) continue;
      place_unit(arguments, unit, before, blocks_per_step, shared);
      before.add(work_of(unit));
    }
  }
  __syncthreads();

  if (threadIdx.x == 0) schedule.counters->merges = shared.merges;
  for (int block = threadIdx.x; block < arguments.blocks; block += THREADS) {
    const BlockItems mine = shared.of_blocks[block];
    WorkItem item{Result::kNone};
    if (mine.first <= mine.last) {
      item = schedule.items[mine.first];
      item.later_items = {mine.first + 1, mine.last + 1};
    }
    schedule.first_items[block] = item;
  }
}
