// Writes keys and values to their slots. kv_writer.cuh does the packing.
#include "kv_writer.cuh"

using namespace kernel_routes;

struct Arguments {
  Destination destination;
  Heads keys;
  Heads values;
  u32 tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) kv_write(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const Destination& destination = arguments.destination;
  const u32 index = blockIdx.x * kBlockGroups + threadIdx.x / kGroupLanes;
  const bool exists = index / destination.cache.heads < arguments.tokens;
  const u32 token = exists ? index / destination.cache.heads : 0;  // A spare group works, but stores nothing.
  const u32 head = index % destination.cache.heads;
  if (token < kPrefetchedTokens) destination.prefetch(token, head);
  ptx::wait_for_previous_kernel();

  const i64 slot_number = destination.slot_mapping[token];
  const Words key = *arguments.keys.chunk(token, head);
  const Words value = *arguments.values.chunk(token, head);
  const SlotWriter writer(exists ? destination.find_slot(slot_number, head) : nullptr);
  destination.store(writer, key, value);
}
