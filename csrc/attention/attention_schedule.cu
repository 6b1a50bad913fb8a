// Shares a batch out among the blocks of paged_attention.cu, as schedule.cuh describes. It is one block.
//
// Units are placed in whatever order their threads arrive, which changes no bit of the result.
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
};

constexpr int kUnitCost = 1;  // In steps: what it takes to start a unit and to write its result.
constexpr int kMinShare = kShortestSpan / kStepTokens;

struct Totals {
  u32 units;
  u32 cost;
  u32 partials;
};

struct BlockItems {
  int first;
  int last;
};

__device__ int steps_in(Range keys) { return ceil_div(keys.end, kStepTokens) - keys.begin / kStepTokens; }
__device__ int cost_of(const WorkItem& unit) { return kUnitCost + steps_in(unit.keys); }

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

// The most blocks that divide the units evenly. Sequences of one length are then split as little as they can be.
__device__ int blocks_to_use(int blocks, int units) {
  if (units <= blocks) return blocks / units * units;
  return ceil_div(units, ceil_div(units, blocks));
}

__device__ int count_spans(Range keys, int window) {
  int spans = 0;
  for (int position = keys.begin; position < keys.end; position = span_end(position, window)) ++spans;
  return spans;
}

// Cuts a unit into items. A span goes to the block whose share holds its middle.
__device__ void place_unit(const Arguments& arguments, const WorkItem& unit, float blocks_per_step, Totals& totals,
                           BlockItems* block_items) {
  const Schedule& schedule = arguments.schedule;
  const u64 cursor = atomicAdd(&schedule.counters->cursor, 1ull << 32 | cost_of(unit));
  const int units_before = cursor >> 32;
  u32 cost_before = u32(cursor);

  const auto emit = [&](const WorkItem& item, int block) {
    const int index = units_before + block;  // Each item has a later unit or a later block than the one before it.
    schedule.items[index] = item;
    atomicMin(&block_items[block].first, index);
    atomicMax(&block_items[block].last, index);
  };

  WorkItem item = unit;
  int item_block = -1;
  int next_partial = 0;
  int position = unit.keys.begin;
  do {
    const Range span{position, min(span_end(position, arguments.window), unit.keys.end)};
    const bool is_first = position == unit.keys.begin;
    const int cost = steps_in(span) + (is_first ? kUnitCost : 0);
    const int block = min(int(float(2ull * cost_before + cost) * 0.5f * blocks_per_step), arguments.blocks - 1);
    if (!is_first && block != item_block) {
      if (item.result == Result::kOutput) {
        const int partials = 1 + count_spans({position, unit.keys.end}, arguments.window);
        item.result = Result::kOnePartial;
        item.first_partial = atomicAdd(&totals.partials, u32(partials));
        next_partial = item.first_partial + 1;
        const Range all_partials{item.first_partial, item.first_partial + partials};
        schedule.merges[atomicAdd(&schedule.counters->merges, 1u)] = {unit.kv_head, unit.first_row, unit.rows, all_partials};
      }
      emit(item, item_block);
      item.result = Result::kSpanPartials;
      item.keys.begin = position;
      item.first_partial = next_partial;
    }
    item_block = block;
    item.keys.end = span.end;
    ++next_partial;
    cost_before += cost;
    position = span.end;
  } while (position < unit.keys.end);
  emit(item, item_block);
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_schedule(const __grid_constant__ Arguments arguments) {
  const Schedule& schedule = arguments.schedule;
  Totals& totals = *reinterpret_cast<Totals*>(ptx::shared_memory());
  BlockItems* block_items = reinterpret_cast<BlockItems*>(ptx::shared_memory() + 16);
  const int units_per_head = ceil_div(arguments.max_query_length * arguments.group, arguments.unit_rows);
  const int unit_numbers = arguments.sequences * arguments.kv_heads * units_per_head;
  ptx::wait_for_previous_kernel();
  if (threadIdx.x == 0) {
    totals = {};
    schedule.counters->cursor = 0;
    schedule.counters->merges = 0;
  }
  for (int block = threadIdx.x; block < arguments.blocks; block += THREADS) block_items[block] = {0x7fffffff, -1};
  __syncthreads();

  for (int sequence = threadIdx.x; sequence < arguments.sequences; sequence += THREADS)
    if (!is_within_limits(arguments, sequence)) atomicAdd(&schedule.counters->rejected_sequences, 1u);
  for (int number = threadIdx.x; number < unit_numbers; number += THREADS) {
    const WorkItem unit = describe_unit(arguments, number, units_per_head);
    if (unit.rows <= 0) continue;
    atomicAdd(&totals.units, 1u);
    atomicAdd(&totals.cost, u32(cost_of(unit)));
  }
  __syncthreads();

  for (int number = threadIdx.x; number < unit_numbers; number += THREADS) {
    const WorkItem unit = describe_unit(arguments, number, units_per_head);
    if (unit.rows <= 0) continue;
    const float blocks_per_step = float(blocks_to_use(arguments.blocks, totals.units)) / float(totals.cost);
    place_unit(arguments, unit, fminf(blocks_per_step, 1.0f / kMinShare), totals, block_items);
  }
  __syncthreads();

  for (int block = threadIdx.x; block < arguments.blocks; block += THREADS) {
    const BlockItems mine = block_items[block];
    WorkItem item{Result::kNone};
    if (mine.first <= mine.last) {
      item = schedule.items[mine.first];
      item.later_items = {mine.first + 1, mine.last + 1};
    }
    schedule.first_items[block] = item;
  }
}
