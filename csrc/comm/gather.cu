// An all-gather of bytes through memory that the ranks of one node share. comm/ipc.py sets the macros.
//
// The payloads form one stream of chunks, dealt to lanes. A block serves one peer in one lane: it puts
// a chunk in the peer's mailbox and raises a flag there, then waits for the peer's flag and copies
// that chunk to the output. A mailbox has two slots, used in turn. A peer that has raised the flag of
// one round has emptied the slot of the round before, so nothing else needs acknowledging.
//
// The round's number lives in device memory, where a CUDA graph cannot freeze it, and no data is ever
// read as a flag.
#include "ptx.cuh"

using namespace kernel_routes;

struct Flag {
  u32 round;
  u32 signature;
};

struct alignas(128) Mailbox {
  u64 flags[2];
  u32 round;  // Only its owner touches this.
  alignas(128) char slots[2][CHUNK_BYTES];
};
static_assert(sizeof(Mailbox) == MAILBOX_BYTES);

// Row r of rank p goes to target + (r * ranks + p) * row_bytes.
struct Payload {
  const char* source;
  char* target;
  i64 source_stride;
  u32 row_bytes;
  u32 begin;  // Its place in the stream: a multiple of 16.
  u32 end;
  u32 alignment;  // Of every row, on both sides.
};

struct Arguments {
  Mailbox* mailboxes[MOST_RANKS];  // Each rank's [lanes, ranks].
  Payload payloads[2];
  u64* alarm;
  u64 timeout_nanoseconds;
  u32 signature;  // Of the sizes, which all ranks must agree on.
  u32 chunks;
  int rank;
};

template <class Unit, bool kSend>
__device__ void copy_units(const Payload& payload, char* slot, u32 chunk_begin) {
  constexpr int kBatch = 4;  // Loads in flight.
  constexpr u32 kStep = THREADS * sizeof(Unit);
  const u32 end = min(payload.end, chunk_begin + CHUNK_BYTES);
  const auto outside = [&](u32 place) {
    const u32 row = (place - payload.begin) / payload.row_bytes, byte = (place - payload.begin) % payload.row_bytes;
    if constexpr (kSend) return payload.source + row * payload.source_stride + byte;
    else return payload.target + (i64(row) * gridDim.x + blockIdx.x) * payload.row_bytes + byte;
  };
#pragma unroll 1
  for (u32 first = max(payload.begin, chunk_begin) + threadIdx.x * sizeof(Unit); first < end; first += kBatch * kStep) {
    Unit units[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (const u32 place = first + i * kStep; place < end)
        units[i] = *reinterpret_cast<const Unit*>(kSend ? outside(place) : slot + (place - chunk_begin));
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (const u32 place = first + i * kStep; place < end) {
        if constexpr (kSend) *reinterpret_cast<Unit*>(slot + (place - chunk_begin)) = units[i];
        else *reinterpret_cast<Unit*>(outside(place)) = units[i];
      }
  }
}

template <bool kSend>
__device__ void copy_chunk(const Arguments& arguments, char* slot, u32 chunk) {
#pragma unroll 1
  for (const Payload& payload : arguments.payloads) {
    if (payload.alignment >= sizeof(Words))
      copy_units<Words, kSend>(payload, slot, chunk * CHUNK_BYTES);
    else if (payload.alignment >= sizeof(u32))
      copy_units<u32, kSend>(payload, slot, chunk * CHUNK_BYTES);
    else
      copy_units<char, kSend>(payload, slot, chunk * CHUNK_BYTES);
  }
}

enum Fault : u64 { kNeverArrived = 1, kOtherSizes = 2 };

// comm/watchdog.py polls the alarm and ends the process. The kernel never returns, so nothing reads its output.
__device__ void give_up(Fault fault, const Arguments& arguments) {
  constexpr u64 kGraceNanoseconds = 2'000'000'000;
  ptx::release_to_peer(arguments.alarm, fault << 32 | arguments.rank << 16 | blockIdx.x);
  for (const u64 start = ptx::nanoseconds(); ptx::nanoseconds() - start < kGraceNanoseconds;) {}
  __trap();  // A thread that waits for the GPU may be holding Python's lock.
}

__device__ void wait_for_peer(const u64* flag, Flag expected, const Arguments& arguments) {
  const u64 start = ptx::nanoseconds();
  u64 found;
  while (u32(found = ptx::acquire_from_peer(flag)) != expected.round)
    if (ptx::nanoseconds() - start > arguments.timeout_nanoseconds) give_up(kNeverArrived, arguments);
  if (found >> 32 != expected.signature) give_up(kOtherSizes, arguments);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) gather(const __grid_constant__ Arguments arguments) {
  const int ranks = gridDim.x, peer = blockIdx.x, lane = blockIdx.y;
  Mailbox& theirs = arguments.mailboxes[peer][lane * ranks + arguments.rank];
  Mailbox& mine = arguments.mailboxes[arguments.rank][lane * ranks + peer];
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  Flag flag{mine.round, arguments.signature};
#pragma unroll 1
  for (u32 chunk = lane; chunk < arguments.chunks; chunk += gridDim.y) {
    const int slot = ++flag.round % 2;
    copy_chunk<true>(arguments, theirs.slots[slot], chunk);
    __syncthreads();
    if (threadIdx.x == 0) {
      ptx::release_to_peer(&theirs.flags[slot], u64(flag.signature) << 32 | flag.round);
      mine.round = flag.round;
      wait_for_peer(&mine.flags[slot], flag, arguments);
    }
    __syncthreads();
    copy_chunk<false>(arguments, mine.slots[slot], chunk);
  }
}
