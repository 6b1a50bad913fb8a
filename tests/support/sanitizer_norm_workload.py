"""The norm and the gated activations, alone and in a GEMM, on ragged shapes."""

import torch

from kernel_routes.kernels.gemm import runtime, sm90_prefill_gemm
from kernel_routes.kernels.gemm.decode_gemm_activated import Block
from kernel_routes.kernels.gemm.sm90_packed_gemm import Schedule
from kernel_routes.kernels.gemm.sm90_stream_k import Cut
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.ops import gelu_tanh_and_mul, pack, rms_norm, silu_and_mul
from kernel_routes.tiles import Tile
from support.tensors import gaussian, weight_with_escapes

IN_A_GEMM = {Block(Tile(1, 8, 3), paired=True): 5, Block(Tile(4, 32, 2)): 19}
IN_A_GEMM |= {
    Schedule(32, 12, 1, 8): 19,
    Schedule(128, 8, 1, 8): 150,
    Schedule(256, 8, 1, 1): 70,
    sm90_prefill_gemm.Schedule(208, 1, Cut.LAST_WAVE): 230,
    sm90_prefill_gemm.Schedule(128, 8): 150,
}

for shape in ((3, 5, 128), (3, 576), (2, 2560), (5, 1002), (1, 6)):
    x, weight = gaussian(*shape, device="cuda"), gaussian(shape[-1], device="cuda")
    found = [rms_norm(x, weight, 1e-6), *rms_norm(x, weight, 1e-6, x)]
    leaf = x.clone().requires_grad_()
    found += torch.autograd.grad(rms_norm(leaf, weight, 1e-6, x), leaf, (x, x))
    for activate in (silu_and_mul, gelu_tanh_and_mul):
        leaf = x.clone().requires_grad_()
        out = activate(leaf)
        out.backward(out.detach())
        found += out, leaf.grad
    assert all(tensor.cpu().isfinite().all() for tensor in found)
if torch.cuda.get_device_capability() == (9, 0):
    packed, bias = pack(weight_with_escapes(160, 1024, device="cuda")), gaussian(160, device="cuda")
    for choice, tokens in IN_A_GEMM.items():
        x, out = gaussian(tokens, 1024, device="cuda"), gaussian(tokens, 80, device="cuda")
        runtime.prepare_activated(0, x, packed, Activation.SILU, choice)(x, packed, bias, out)
        assert out.cpu().isfinite().all()
print("workload finished")
