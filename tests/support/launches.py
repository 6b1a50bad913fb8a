"""Single kernels, on a tile or schedule of the test's choice."""

from kernel_routes.kernels.gemm import decode_gemm
from support.tensors import poisoned


def decode(x, weights, tile, bias=None, fp32=()):
    """`fp32` holds the places of the weights whose outputs are FP32."""
    outs = [poisoned(x, weight.shape[0], i in fp32) for i, weight in enumerate(weights)]
    decode_gemm.prepare(0, x, weights, outs, tile)(x, weights, bias, outs)
    return outs
