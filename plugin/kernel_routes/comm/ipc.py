"""The gather through CUDA IPC: set-up, arguments and launch of csrc/comm/gather.cu."""

import ctypes
import math
import zlib
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

import torch.distributed as dist

from kernel_routes import envs
from kernel_routes.comm import watchdog
from kernel_routes.comm.agreement import UnavailableError, on_every_rank
from kernel_routes.comm.payload import Payload
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.cuda.shared_buffer import SharedBuffer
from kernel_routes.tiles import ceil_div

MOST_RANKS = 16
LOST_WRITES = "writes from peers do not arrive"
_THREADS = 256
_CHUNK_BYTES = 16 << 10
_MAILBOX_BYTES = 128 + 2 * _CHUNK_BYTES
_MAILBOXES = 64  # A block each. Blocks wait for each other, so any GPU must hold them all at once.
_MOST_BYTES = 2**31
# The counter wraps after a hundred gathers, so that every run proves it harmless.
_FIRST_ROUND = 2**32 - 100
NBYTES = _MAILBOXES * _MAILBOX_BYTES

_MACROS = {
    "THREADS": _THREADS,
    "CHUNK_BYTES": _CHUNK_BYTES,
    "MAILBOX_BYTES": _MAILBOX_BYTES,
    "MOST_RANKS": MOST_RANKS,
}
SPEC = KernelSpec("gather", tuple(_MACROS.items()), _THREADS, 0)


class PayloadArguments(ctypes.Structure):
    _fields_ = (
        ("source", c_void_p),
        ("target", c_void_p),
        ("source_stride", c_int64),
        *((name, c_uint32) for name in ("row_bytes", "begin", "end", "alignment")),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        ("mailboxes", c_void_p * MOST_RANKS),
        ("payloads", PayloadArguments * 2),
        ("alarm", c_void_p),
        ("timeout_nanoseconds", c_uint64),
        ("signature", c_uint32),
        ("chunks", c_uint32),
        ("rank", c_int),
    )


class IpcTransport:
    nbytes = NBYTES

    def __init__(self, device: int, rank: int, addresses: Sequence[int], timeout: float) -> None:
        """`addresses` are those of every rank's mailboxes, as this process sees them."""
        self._kernel = load_kernel(SPEC, device)
        self._ranks = len(addresses)
        self._common = Arguments(
            tuple(addresses),
            alarm=watchdog.alarm_address(device),
            timeout_nanoseconds=int(timeout * 1e9),
            rank=rank,
        )

    def try_gather(self, payloads: Sequence[Payload]) -> bool:
        arguments = Arguments.from_buffer_copy(self._common)
        end = 0
        for i, payload in enumerate(payloads):
            source = payload.source
            begin = ceil_div(end, 16) * 16
            end = begin + source.numel()
            if end > _MOST_BYTES:
                return False
            rows = source.data_ptr(), payload.target.data_ptr(), source.stride(0), source.shape[1]
            alignment = math.gcd(16, *rows)
            arguments.payloads[i] = PayloadArguments(*rows, begin, end, alignment)
        arguments.signature = zlib.crc32(repr([p.source.shape for p in payloads]).encode())
        arguments.chunks = ceil_div(end, _CHUNK_BYTES)
        lanes = min(arguments.chunks, _MAILBOXES // self._ranks)
        self._kernel.launch((self._ranks, lanes), arguments)
        return True


def empty_mailboxes(buffer: SharedBuffer) -> None:
    buffer.fill(_FIRST_ROUND, 0, NBYTES // 4)


def _node() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def connect(group: dist.ProcessGroup, device: int) -> IpcTransport:
    """Every rank of the group calls this."""
    rank, ranks = group.rank(), group.size()
    if ranks > MOST_RANKS:
        raise UnavailableError(f"it takes at most {MOST_RANKS} ranks")
    if len(set(on_every_rank(group, _node))) > 1:
        raise UnavailableError("the ranks are on more than one node")
    buffers: dict[int, SharedBuffer] = {}

    def export() -> bytes:
        load_kernel(SPEC, device)
        watchdog.alarm_address(device)
        buffers[rank] = SharedBuffer.allocate(device, NBYTES)
        empty_mailboxes(buffers[rank])
        return buffers[rank].handle()

    def open_and_write_to_peers() -> None:
        for peer, handle in enumerate(handles):
            if peer != rank:
                buffers[peer] = SharedBuffer.open(device, handle)
            buffers[peer].fill(rank, first=rank, count=1)

    def check_peer_writes() -> None:
        # Some PCIe systems advertise peer access, and then drop the writes.
        if buffers[rank].first_words(ranks) != list(range(ranks)):
            raise RuntimeError(LOST_WRITES)
        empty_mailboxes(buffers[rank])

    try:
        handles = on_every_rank(group, export)
        on_every_rank(group, open_and_write_to_peers)
        on_every_rank(group, check_peer_writes)
    except UnavailableError:
        own = buffers.pop(rank, None)
        for buffer in buffers.values():
            buffer.close()
        on_every_rank(group, lambda: None)  # A barrier.
        if own:  # Only now that no peer maps it.
            own.close()
        raise
    addresses = [buffers[peer].address for peer in range(ranks)]
    return IpcTransport(device, rank, addresses, envs.GATHER_TIMEOUT.get())
