// What attention_schedule.cu tells paged_attention.cu and attention_merge.cu.
//
// A unit is one sequence's keys for one KV head, with as many rows of queries as a block holds. The units' spans are
// laid end to end, and each block takes an equal share of them. A work item is what one block takes of one unit.
#pragma once

#include "types.cuh"

namespace kernel_routes {

enum class Result : int {
  kNone,          // The block has no work.
  kOutput,        // The item is a whole unit.
  kOnePartial,    // It starts its unit, so it can merge its spans as it goes.
  kSpanPartials,  // It starts later, so each span has to wait for those before it.
};

struct alignas(16) WorkItem {
  Result result;
  int sequence;
  int kv_head;
  int first_row;  // Counted over the whole batch.
  int rows;
  int position_offset;  // A query's position in its sequence, less its index in the batch.
  Range keys;
  int first_partial;
  Range later_items;  // In a block's first item: the others that it takes.
};

// A unit that several blocks share.
struct alignas(16) MergeItem {
  int kv_head;
  int first_row;
  int rows;
  Range partials;
};

struct alignas(16) ScheduleCounters {
  u32 merges;
  u32 rejected_sequences;
};

struct Schedule {
  ScheduleCounters* counters;
  WorkItem* first_items;  // One for each block.
  WorkItem* items;
  MergeItem* merges;
};

}  // namespace kernel_routes
