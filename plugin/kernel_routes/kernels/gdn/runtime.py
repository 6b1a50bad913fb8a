"""Launches csrc/gdn/gdn_inputs.cu and gdn_recurrence.cu, or their versions for decode."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.gdn import heuristics
from kernel_routes.kernels.gdn.heuristics import HEAD_SIZE, Block
from kernel_routes.kernels.gdn.operands import Call
from kernel_routes.kernels.norm import gated_rms_norm
from kernel_routes.kernels.operands import Matrix, address_of, is_aligned, matrix
from kernel_routes.tiles import ceil_div

MIN_ARCH = 80
TAPS = 4
_GATE_FLOATS = 4
_INPUT_WARPS = 4
_DECODE_INPUT_WARPS = 4
_TILE_TOKENS = 8
_MOST_DECODE_SEQUENCES = 65535  # Each is a row of the grid.
_VECTORS = "starts", "slots", "has_initial_state", "checkpoint_offsets", "checkpoint_slots"
_GATE_INPUTS = "a", "b", "a_log", "dt_bias"
_SHARED_FIELDS = *(f"batch.{name}.data" for name in _VECTORS), "workspace.data", "out"


class Integers(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int), ("bytes", c_int))


class Batch(ctypes.Structure):
    _fields_ = (
        *((name, Integers) for name in _VECTORS),
        *((name, c_int) for name in ("sequences", "tokens", "pool_slots", "padding_slot")),
    )


class Workspace(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("key_heads", c_int), ("value_heads", c_int))


class Numbers(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("row_stride", c_int64),
        ("column_stride", c_int),
        ("is_fp32", c_int),
    )


class ConvStates(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("slot_stride", c_int64),
        ("channel_stride", c_int),
        ("token_stride", c_int),
        ("has_aligned_quads", c_int),
    )


class Inputs(ctypes.Structure):
    _fields_ = (
        ("batch", Batch),
        ("workspace", Workspace),
        ("qkv", Matrix),
        *((name, Numbers) for name in _GATE_INPUTS),
        ("conv_weight", c_void_p),
        ("conv_states", ConvStates),
        ("out", c_void_p),
        ("scale", c_float),
    )


class RecurrenceArguments(ctypes.Structure):
    _fields_ = (
        ("batch", Batch),
        ("workspace", Workspace),
        ("states", c_void_p),
        ("slot_stride", c_int64),
        ("out", c_void_p),
    )


def inputs_spec(dtype: torch.dtype) -> KernelSpec:
    threads = 32 * _INPUT_WARPS
    macros = {"FP16": dtype == torch.float16, "THREADS": threads, "TILE_TOKENS": _TILE_TOKENS}
    return KernelSpec("gdn_inputs", tuple(macros.items()), threads, 0)


def recurrence_spec(dtype: torch.dtype, block: Block) -> KernelSpec:
    token_floats = 2 * HEAD_SIZE + block.block_columns + _GATE_FLOATS
    partial_floats = (32 + heuristics.WARP_GROUPS) * block.columns
    floats = (block.stages * block.chunk + 1) * token_floats
    floats += block.warps * (block.chunk + 1) * partial_floats
    shared_bytes = 16 * ceil_div(floats, 4)
    macros = {name.upper(): value for name, value in block._asdict().items()}
    macros |= {"FP16": dtype == torch.float16, "SHARED_SIZE": shared_bytes}
    return KernelSpec("gdn_recurrence", tuple(macros.items()), 32 * block.warps, shared_bytes)


def decode_inputs_spec(dtype: torch.dtype) -> KernelSpec:
    threads = 32 * _DECODE_INPUT_WARPS
    macros = ("FP16", dtype == torch.float16), ("THREADS", threads)
    return KernelSpec("gdn_decode_inputs", macros, threads, 0)


def decode_recurrence_spec(dtype: torch.dtype) -> KernelSpec:
    block = heuristics.DECODE
    macros = {name.upper(): value for name, value in block._asdict().items()}
    macros |= {"FP16": dtype == torch.float16}
    return KernelSpec("gdn_decode_recurrence", tuple(macros.items()), 32 * block.warps, 0)


def all_specs(dtype: torch.dtype) -> set[KernelSpec]:
    """The kernels of a whole layer, in any batch."""
    specs = {gated_rms_norm.kernel_spec(dtype), inputs_spec(dtype)}
    specs |= {decode_inputs_spec(dtype), decode_recurrence_spec(dtype)}
    specs |= {recurrence_spec(dtype, block) for block in heuristics.BLOCKS}
    return specs


def unsupported_reason(arch: int, head_size: int, taps: int) -> str | None:
    if arch < MIN_ARCH:
        return f"the gated delta net's kernels need sm_{MIN_ARCH} or later, not sm_{arch}"
    if head_size != HEAD_SIZE:
        return f"the gated delta net's kernels need heads of {HEAD_SIZE}, not {head_size}"
    if taps != TAPS:
        return f"the gated delta net's kernels need a convolution of width {TAPS}, not {taps}"
    return None


def _check(device: int, call: Call) -> None:
    taps = TAPS if call.conv_weight is None else call.conv_weight.shape[1]
    if reason := unsupported_reason(devices.gpu(device).arch, call.head_size, taps):
        raise ValueError(f"On a GPU, {reason}.")
    states = call.recurrent_states
    if states is None:
        return
    if not states[:1].is_contiguous() or states.data_ptr() % 16 or states.stride(0) % 4:
        raise ValueError("Each slot of the recurrent state must be dense, and aligned to 16 bytes.")


def _vectors(call: Call) -> tuple[Tensor | None, ...]:
    return (
        call.cu_seqlens,
        call.slots,
        call.has_initial_state,
        call.checkpoint_offsets,
        call.checkpoint_slots,
    )


def _integers(vector: Tensor | None) -> Integers:
    if vector is None:
        return Integers()
    return Integers(None, vector.stride(0) * vector.element_size(), vector.element_size())


def _numbers(x: Tensor) -> Numbers:
    return Numbers(None, x.stride(0), x.stride(-1), x.dtype == torch.float32)


def _conv_states(states: Tensor | None) -> ConvStates:
    if states is None:
        return ConvStates()
    slot_stride, channel_stride, token_stride = states.stride()
    starts = states.data_ptr(), slot_stride * states.itemsize, token_stride * states.itemsize
    has_aligned_quads = channel_stride == 1 and all(start % 8 == 0 for start in starts)
    return ConvStates(None, slot_stride, channel_stride, token_stride, has_aligned_quads)


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def readable(call: Call) -> Call:
    """With copies of what the kernels cannot read in place."""
    if call.qkv.stride(1) != 1 or not is_aligned(call.qkv):
        call = call._replace(qkv=_dense_copy(call.qkv))
    weight = call.conv_weight
    if weight is not None and (weight.data_ptr() % 16 or not weight.is_contiguous()):
        call = call._replace(conv_weight=_dense_copy(weight))
    return call


def batch_of(call: Call) -> Batch:
    """Without its addresses."""
    pool_slots = 0 if call.recurrent_states is None else len(call.recurrent_states)
    vectors = map(_integers, _vectors(call))
    return Batch(*vectors, call.sequences, len(call.qkv), pool_slots, call.padding_slot)


def _is_decode(call: Call) -> bool:
    """Most sequences then have one token, though the kernels take any lengths."""
    is_short = len(call.qkv) <= call.sequences <= _MOST_DECODE_SEQUENCES
    return is_short and call.recurrent_states is not None


def prepare_inputs(device: int, call: Call) -> Callable[[Tensor, Call], Tensor]:
    """For readable calls. The result takes the output and a call, and returns the workspace."""
    tokens, channels = call.qkv.shape
    heads = channels // HEAD_SIZE
    arguments = Inputs(
        batch_of(call),
        Workspace(None, call.key_heads, call.value_heads),
        matrix(call.qkv),
        *map(_numbers, (call.a, call.b, call.a_log, call.dt_bias)),
        conv_states=_conv_states(call.conv_states),
        scale=call.scale,
    )
    if _is_decode(call):
        spec = decode_inputs_spec(call.qkv.dtype)
        warps = heads + ceil_div(call.value_heads, 32)
        grid = ceil_div(warps, spec.threads // 32), call.sequences
    else:
        spec = inputs_spec(call.qkv.dtype)
        grid = call.sequences + ceil_div(tokens, _TILE_TOKENS), ceil_div(heads, _INPUT_WARPS)
    operand_fields = (f"{name}.data" for name in ("qkv", *_GATE_INPUTS, "conv_states"))
    fields = *_SHARED_FIELDS, *operand_fields, "conv_weight"
    run = launch.prepare(spec, device, grid, arguments, *fields)
    workspace_shape = tokens, channels + _GATE_FLOATS * call.value_heads

    def fill(out: Tensor, call: Call) -> Tensor:
        workspace = out.new_empty(workspace_shape, dtype=torch.float32)
        inputs = call.qkv, call.a, call.b, call.a_log, call.dt_bias
        tensors = *_vectors(call), workspace, out, *inputs, call.conv_states, call.conv_weight
        run(*map(address_of, tensors))
        return workspace

    return fill


def _prepare_recurrence(device: int, call: Call) -> Callable[..., None]:
    columns = call.value_heads * HEAD_SIZE
    if _is_decode(call):
        spec = decode_recurrence_spec(call.qkv.dtype)
        grid = columns // heuristics.DECODE.block_columns, call.sequences
    else:
        block = heuristics.choose(devices.gpu(device), call.value_heads)
        spec = recurrence_spec(call.qkv.dtype, block)
        grid = call.sequences * columns // block.block_columns, 1
    layout = Workspace(None, call.key_heads, call.value_heads)
    slot_stride = 0 if call.recurrent_states is None else call.recurrent_states.stride(0)
    arguments = RecurrenceArguments(batch_of(call), layout, None, slot_stride)
    return launch.prepare(spec, device, grid, arguments, *_SHARED_FIELDS, "states")


def prepare(device: int, call: Call) -> Callable[[Tensor, Call], None]:
    """The result takes the output to fill, and a call with the same layouts."""
    _check(device, call)
    example = readable(call)
    needs_copies = example is not call
    has_sequences = call.sequences > 0
    run_inputs = prepare_inputs(device, example)
    run_recurrence = _prepare_recurrence(device, example)

    def fill(out: Tensor, call: Call) -> None:
        workspace = run_inputs(out, readable(call) if needs_copies else call)
        if has_sequences:
            tensors = *_vectors(call), workspace, out, call.recurrent_states
            run_recurrence(*map(address_of, tensors))

    return fill
