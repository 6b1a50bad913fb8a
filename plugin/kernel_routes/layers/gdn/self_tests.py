"""The self-check of the gated delta net's kernels."""

import torch

from kernel_routes.autotune import scratch, self_check
from kernel_routes.kernels.gdn.runtime import TAPS
from kernel_routes.ops.gated_delta_net import DeltaNetStates, advance_delta_net
from kernel_routes.ops.gated_norm import gated_rms_norm

_PROMPT_TOKENS = 27  # More than a chunk.


def _prefill_and_decode(operands: list[torch.Tensor]) -> torch.Tensor:
    qkv, a, b, z, conv_weight, a_log, dt_bias, norm_weight = operands
    heads, size = z.shape[1:]
    recurrent = qkv.new_zeros((1, heads, size, size), dtype=torch.float32)
    conv = qkv.new_zeros((1, qkv.shape[1], TAPS - 1))
    states = DeltaNetStates(recurrent, conv, qkv.new_zeros(1, dtype=torch.int32))
    outs = []
    for rows in (slice(_PROMPT_TOKENS), slice(_PROMPT_TOKENS, None)):
        starts = qkv.new_tensor([0, len(qkv[rows])], dtype=torch.int32)
        inputs = qkv[rows], a[rows], b[rows], conv_weight, a_log, dt_bias
        outs.append(advance_delta_net(*inputs, starts, states))
    return gated_rms_norm(torch.cat(outs), z, norm_weight, 1e-6)


def kernels(device: torch.device, dtype: torch.dtype, size: int) -> None:
    """Against the CPU path, with one key head and two value heads."""
    tokens = _PROMPT_TOKENS + 1
    of_tokens = (tokens, 4 * size), (tokens, 2), (tokens, 2), (tokens, 2, size)
    of_weights = (4 * size, TAPS), (2,), (2,), (size,)
    operands = [scratch.values(device, dtype, *shape) for shape in of_tokens + of_weights]
    expected = _prefill_and_decode([operand.cpu() for operand in operands])
    self_check.require_close("the gated delta net", _prefill_and_decode(operands).cpu(), expected)
