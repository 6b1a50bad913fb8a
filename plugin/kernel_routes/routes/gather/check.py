"""The contract and the benchmark of gather."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from kernel_routes.autotune import timer
from kernel_routes.comm import ipc
from kernel_routes.comm.gatherer import OneMessage
from kernel_routes.comm.payload import Payload, gathered_shape
from kernel_routes.comm.transport import Transport
from kernel_routes.cuda.shared_buffer import SharedBuffer
from kernel_routes.errors import ConfigError
from kernel_routes.ops import all_gather_pair
from kernel_routes.ops.gather import connection_of
from kernel_routes.tiles import ceil_div
from kernel_routes.validate.results import Finding, Timing

# Kimi-K3's routed down projection and router.
_PAIR = ((3584, torch.bfloat16), (896, torch.float32))
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn)
_SIMULATED_RANKS = 8
_TIMEOUT_SECONDS = 20
_CALLS = 500
_REPLAYS = 7


class _RanksAsStreams:
    """The IPC kernel's ranks in one process, on one GPU."""

    def __init__(self, ranks: int) -> None:
        device = torch.cuda.current_device()
        self._buffers = [SharedBuffer.allocate(device, ipc.NBYTES) for _ in range(ranks)]
        for buffer in self._buffers:
            ipc.empty_mailboxes(buffer)
        addresses = [buffer.address for buffer in self._buffers]
        self.transports = [
            ipc.IpcTransport(device, rank, addresses, _TIMEOUT_SECONDS) for rank in range(ranks)
        ]
        self.streams = [torch.cuda.Stream() for _ in range(ranks)]

    def on_each(self, work: Callable[[int], object]) -> None:
        torch.cuda.synchronize()
        for rank, stream in enumerate(self.streams):
            with torch.cuda.stream(stream):
                work(rank)
        torch.cuda.synchronize()

    def __enter__(self) -> "_RanksAsStreams":
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._buffers:
            buffer.close()


def _random_bits(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    shape = rows, width * dtype.itemsize
    return torch.randint(256, shape, dtype=torch.uint8, device=device).view(dtype)


def _payloads(tensors: Sequence[Tensor], dim: int, ranks: int) -> list[Payload]:
    return [Payload.of(x, x.new_empty(gathered_shape(x, dim, ranks)), dim) for x in tensors]


def _is_exact(by_rank: Sequence[Sequence[Tensor]], dim: int) -> bool:
    payloads = [_payloads(tensors, dim, len(by_rank)) for tensors in by_rank]
    if by_rank[0][0].is_cuda:
        with _RanksAsStreams(len(by_rank)) as ranks:
            ranks.on_each(lambda rank: ranks.transports[rank].try_gather(payloads[rank]))
    else:
        sent = torch.stack([torch.cat([p.source.flatten() for p in own]) for own in payloads])
        for own in payloads:
            OneMessage(lambda _: sent).try_gather(own)
    expected = [
        torch.cat([x.view(torch.uint8) for x in parts], dim) for parts in zip(*by_rank, strict=True)
    ]
    return all(
        torch.equal(payload.target.flatten(), whole.flatten())
        for own in payloads
        for payload, whole in zip(own, expected, strict=True)
    )


def check(device: torch.device) -> Iterator[Finding]:
    cases = list(itertools.product(itertools.pairwise(_DTYPES), (33, 132, 4096), (0, 1)))
    exact = all(
        _is_exact([[_random_bits(5, width, t, device) for t in dtypes] for _ in range(4)], dim)
        for dtypes, width, dim in cases
    )
    yield Finding("random bytes arrive unchanged", exact, f"{len(cases)} pairs, 4 simulated ranks")


def _pair(tokens: int, ranks: int) -> list[Tensor]:
    device = torch.device("cuda", torch.cuda.current_device())
    return [_random_bits(tokens, ceil_div(width, ranks), dtype, device) for width, dtype in _PAIR]


def _protocol_microseconds(tokens: int) -> float:
    """A graph for each rank: the branches of one graph need not run at once."""
    size = _SIMULATED_RANKS
    payloads = [_payloads(_pair(tokens, size), 1, size) for _ in range(size)]
    graphs: list[timer.Graph] = []
    with _RanksAsStreams(size) as ranks:

        def capture(rank: int) -> None:
            gather = ranks.transports[rank].try_gather
            graphs.append(timer.Graph(lambda _: gather(payloads[rank]), 1, _CALLS))

        ranks.on_each(capture)
        for _ in range(_REPLAYS):
            ranks.on_each(lambda rank: graphs[rank].take_turn())
    return graphs[0].microseconds()


def _beside_nccl(tokens: int) -> Timing:
    transport = Transport(None)
    tensors = _pair(tokens, dist.get_world_size())
    assert dist.group.WORLD is not None
    gatherer = connection_of(dist.group.WORLD, tensors[0].device).gatherer
    before = dict(gatherer.calls)
    candidates: dict[str, timer.Call] = {
        "NCCL": lambda _: [transport.concatenate(x, -1) for x in tensors],
        "gather": lambda _: all_gather_pair(tensors[0], tensors[1], None),
    }
    times = timer.time_all(candidates, copies=1)
    used = [name for name, count in gatherer.calls.items() if count > before[name]]
    case = f"pair, {transport.size} ranks, by {', '.join(used) or 'NCCL'}"
    return Timing(case, tokens, bool(used), "NCCL", "gather", *times)


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    """Under torchrun, beside NCCL. Alone, with no baseline, since no interconnect is involved."""
    if shapes:
        raise ConfigError(f"{route} is timed on Kimi-K3's widths, and takes no others.")
    for tokens in token_counts or (1, 8):
        if dist.is_initialized():
            yield _beside_nccl(tokens)
        else:
            case = f"pair, {_SIMULATED_RANKS} ranks as streams: protocol cost only"
            times = {"gather": _protocol_microseconds(tokens)}
            yield Timing(case, tokens, True, None, "gather", times, {})
