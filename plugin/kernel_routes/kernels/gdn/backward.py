"""Launches csrc/gdn/gdn_recurrence_backward.cu and gdn_inputs_backward.cu."""

import ctypes
from ctypes import c_float

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.gdn import runtime
from kernel_routes.kernels.gdn.heuristics import HEAD_SIZE
from kernel_routes.kernels.gdn.operands import Call, locate_tokens
from kernel_routes.kernels.operands import Matrix, address_of, pointers
from kernel_routes.tiles import ceil_div

_THREADS = 128
_BLOCK_ROWS = 32
_SCAN_BYTES = 2 * 16 * 4 * (3 * HEAD_SIZE + 2 * _BLOCK_ROWS + 4)  # Two stages of 16 tokens.
_TILE_TOKENS = 32
_SCANNED = "e", "du", "dq", "dk_added", "dk_subtracted"


class ScanArguments(ctypes.Structure):
    _fields_ = (
        ("batch", runtime.Batch),
        ("workspace", runtime.Workspace),
        *pointers("pull", *_SCANNED),
    )


class InputsArguments(ctypes.Structure):
    _fields_ = (
        ("workspace", runtime.Workspace),
        ("qkv", Matrix),
        *pointers("conv_weight", "positions", *_SCANNED, "of_qkv", "of_weight", "gate_sums"),
        ("scale", c_float),
    )


def scan_spec(*, by_key: bool) -> KernelSpec:
    macros = ("BY_KEY", by_key), ("THREADS", _THREADS), ("SHARED_SIZE", _SCAN_BYTES)
    return KernelSpec("gdn_recurrence_backward", macros, _THREADS, _SCAN_BYTES)


def inputs_spec(dtype: torch.dtype) -> KernelSpec:
    macros = ("FP16", dtype == torch.float16), ("THREADS", _THREADS), ("TILE_TOKENS", _TILE_TOKENS)
    return KernelSpec("gdn_inputs_backward", macros, _THREADS, 0)


def _of_gates(call: Call, gate_sums: Tensor, positions: Tensor, ends: Tensor) -> list[Tensor]:
    """The gradients of a, b, a_log and dt_bias."""
    of_beta, decay_steps = gate_sums.unbind(2)
    # The steps of a sequence sum to zero, so FP32 would lose a long one's small terms.
    before = torch.nn.functional.pad(decay_steps.T.double().cumsum(1), (1, 0)).T
    of_log_decay = (before[ends] - before[:-1]).float()

    is_padding = positions[:, None] < 0
    a = (call.a.float() + call.dt_bias).masked_fill(is_padding, 0)
    beta = call.b.float().masked_fill(is_padding, 0).sigmoid()
    of_softplus = of_log_decay.masked_fill(is_padding, 0) * -call.a_log.float().exp()
    of_a = of_softplus * a.sigmoid()
    of_a_log = (of_softplus * torch.nn.functional.softplus(a)).sum(0)
    return [of_a, of_beta * beta * (1 - beta), of_a_log, of_a.sum(0)]


def gradients(device: int, call: Call, of_out: Tensor) -> list[Tensor]:
    """Those of `call.differentiable`, for a call with tokens."""
    call = runtime.readable(call)
    tokens, channels = call.qkv.shape
    run_inputs = runtime.prepare_inputs(device, call)
    workspace = run_inputs(of_out.new_empty(of_out.shape), call)
    layout = runtime.Workspace(workspace.data_ptr(), call.key_heads, call.value_heads)

    pull = of_out.to(torch.float32, memory_format=torch.contiguous_format)
    scanned = pull.new_empty((len(_SCANNED), *pull.shape))
    addresses = [*map(Tensor.data_ptr, scanned)]
    scan = ScanArguments(runtime.batch_of(call), layout, pull.data_ptr(), *addresses)
    scan.batch.starts.data = call.cu_seqlens.data_ptr()
    if blocks := call.sequences * call.value_heads * HEAD_SIZE // _BLOCK_ROWS:
        for by_key in (False, True):
            launch.load_kernel(scan_spec(by_key=by_key), device).launch((blocks, 2), scan)

    positions, ends = locate_tokens(call)
    tiles = ceil_div(tokens, _TILE_TOKENS)
    of_qkv = call.qkv.new_empty(call.qkv.shape)
    of_weight = pull.new_empty((tiles, channels, runtime.TAPS))
    gate_sums = pull.new_zeros((tokens, call.value_heads, 2))
    inputs = InputsArguments(
        layout,
        Matrix(call.qkv.data_ptr(), call.qkv.stride(0), tokens, channels),
        address_of(call.conv_weight),
        positions.data_ptr(),
        *addresses,
        *map(Tensor.data_ptr, (of_qkv, of_weight, gate_sums)),
        call.scale,
    )
    grid = tiles, ceil_div(channels // HEAD_SIZE, _THREADS // 32)
    launch.load_kernel(inputs_spec(call.qkv.dtype), device).launch(grid, inputs)

    found = [of_qkv, *_of_gates(call, gate_sums, positions, ends)]
    return found if call.conv_weight is None else [*found, of_weight.sum(0)]
