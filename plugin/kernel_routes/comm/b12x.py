"""The gather through b12x's DCP all-to-all, which serves SM120 GPUs on PCIe.

b12x moves rows of a fixed width, a multiple of 16 bytes. Here they are all one-byte lanes.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernel_routes.comm.agreement import UnavailableError, on_every_rank
from kernel_routes.comm.payload import Payload

WORLD_SIZES = (2, 4, 8, 9, 10, 12, 16)
_LANE = torch.float8_e4m3fn
_ROW_BYTES = 16
# Each width has a channel, which may be set up after the engine has sized its KV cache.
_MOST_CHANNELS = 16
_MOST_BYTES = 64 << 20
_KEY = "kernel-routes"
_THREADS = 512  # b12x compiles for the count, and the defaults of its plans and calls differ.


def _by_token(payload: Payload) -> tuple[Tensor, Tensor]:
    """Source and target, with the tokens as rows even if they are the gathered dimension."""
    source, target = payload.source, payload.target
    if len(source) > 1 or payload.tokens == 1:
        return source, target
    tokens = payload.tokens, -1
    return source[0].view(tokens), target[0].unflatten(1, tokens).transpose(0, 1)


def _lanes(source: Tensor) -> Tensor:
    if padding := -source.shape[1] % _ROW_BYTES:
        source = torch.nn.functional.pad(source, (0, padding))
    if not source.is_contiguous() or source.data_ptr() % _ROW_BYTES:
        source = source.clone(memory_format=torch.contiguous_format)
    return source.view(_LANE)


def _output_for(target: Tensor, width: int) -> Tensor:
    """The target itself if b12x can write padded rows of this width to it, or else a temporary."""
    if target.is_contiguous() and target.shape[2] == width and target.data_ptr() % _ROW_BYTES == 0:
        return target
    return target.new_empty((*target.shape[:2], width))


def _keywords(lanes: Sequence[Tensor]) -> tuple[str, dict[str, Any]]:
    """b12x's method for one tensor or two, and its arguments."""
    if len(lanes) == 1:
        return "all_gather_heads", {"local_input": lanes[0].unsqueeze(1), "threads": _THREADS}
    pair = {"local_first": lanes[0], "local_second": lanes[1], "threads": _THREADS}
    return "all_gather_pair", pair


class _Channel:
    """For one combination of widths."""

    def __init__(self, group: dist.ProcessGroup, lanes: Sequence[Tensor], max_rows: int) -> None:
        pcie = importlib.import_module("b12x.comm.pcie")
        preparation = importlib.import_module("b12x.preparation")
        device = lanes[0].device
        width = sum(tensor.shape[1] for tensor in lanes)
        self._runtime = pcie.DcpAllToAll.from_exchange_group(
            exchange_group=group,
            device=device,
            max_batch_size=max_rows,
            total_heads=group.size(),
            head_dim=width,
            query_head_dim=width,
            stream_affine=False,  # The gatherer orders the streams.
        )
        method, call = _keywords(lanes)
        query = pcie.query_from_runtime(self._runtime, surface=f"DcpAllToAll.{method}", call=call)
        self._plan = pcie.plan(query, runtime=self._runtime)
        ranks = tuple(sorted(dist.get_process_group_ranks(group)))
        request = self._plan.request(
            name=_KEY,
            prepare_call=lambda state: preparation.PreparedCall(run=lambda: state.run(**call)),
            collective=preparation.CollectiveRequirement(key=_KEY, ranks=ranks),
        )

        def once_all_have_compiled(progress: Any) -> str | None:
            if not progress.ready_collectives:
                return None
            on_every_rank(group, lambda: None)  # A barrier.
            return _KEY

        # The session owns the plan, so it stays open. An engine's worker cannot have children.
        self._session = preparation.PreparationSession(
            device=device, autotune=False, compile_workers=0
        )
        self._session.prepare((request,), coordinator=once_all_have_compiled)

    def gather(self, lanes: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        method, call = _keywords(lanes)
        if len(outputs) == 1:
            call["out"] = outputs[0]
        else:
            call["out_first"], call["out_second"] = (out.flatten(1) for out in outputs)
        getattr(self._runtime, method)(**call, plan=self._plan)


class B12xTransport:
    def __init__(self, group: dist.ProcessGroup, max_rows: int) -> None:
        self._group = group
        self._max_rows = max_rows
        self.nbytes = 0
        self._channels: dict[tuple[int, ...], _Channel] = {}
        self.declined_widths: dict[tuple[int, ...], str] = {}

    def _channel(self, lanes: Sequence[Tensor]) -> _Channel | None:
        widths = tuple(tensor.shape[1] for tensor in lanes)

        def prepare() -> None:
            self._channels[widths] = _Channel(self._group, lanes, self._max_rows)

        if widths not in self._channels and widths not in self.declined_widths:
            try:
                if lanes[0].is_cuda and torch.cuda.is_current_stream_capturing():
                    raise UnavailableError("they first came during a graph capture")
                nbytes = 4 * self._max_rows * self._group.size() * sum(widths)  # Its staging slots.
                if len(self._channels) >= _MOST_CHANNELS or self.nbytes + nbytes > _MOST_BYTES:
                    raise UnavailableError("other widths hold all the room for channels")
                on_every_rank(self._group, prepare)
                self.nbytes += nbytes
            except UnavailableError as error:
                self._channels.pop(widths, None)  # Every rank must count the same channels.
                self.declined_widths[widths] = str(error)
        return None if widths in self.declined_widths else self._channels[widths]

    def try_gather(self, payloads: Sequence[Payload]) -> bool:
        sources, targets = zip(*map(_by_token, payloads), strict=True)
        if len(sources[0]) > self._max_rows or len(sources[0]) != len(sources[-1]):
            return False
        for payload, source in zip(payloads, sources, strict=True):
            if source.shape[1] % _ROW_BYTES and payload.itemsize != 2:
                return False
        lanes = [_lanes(source) for source in sources]
        channel = self._channel(lanes)
        if channel is None:
            return False
        outputs = [
            _output_for(target, tensor.shape[1])
            for target, tensor in zip(targets, lanes, strict=True)
        ]
        channel.gather(lanes, [out.view(_LANE) for out in outputs])
        for target, out in zip(targets, outputs, strict=True):
            if out is not target:
                target.copy_(out[..., : target.shape[2]])
        return True


def _require_support(device: torch.device) -> None:
    if not (importlib.util.find_spec("b12x") and importlib.util.find_spec("b12x.comm")):
        raise ImportError("neither FlashInfer nor b12x is installed")
    if not importlib.import_module("b12x.comm.pcie").is_supported(device):
        raise RuntimeError("b12x does not support these GPUs")


def connect(group: dist.ProcessGroup, device: torch.device, max_rows: int) -> B12xTransport:
    """Every rank of the group calls this."""
    on_every_rank(group, lambda: _require_support(device))
    if group.size() not in WORLD_SIZES:
        raise UnavailableError(f"b12x does not take {group.size()} ranks")
    return B12xTransport(group, max_rows)
