"""The norm and the gated activations on ragged shapes."""

from kernel_routes.ops import gelu_tanh_and_mul, rms_norm, silu_and_mul
from support.tensors import gaussian

for shape in ((3, 5, 128), (3, 576), (2, 2560), (5, 1002), (1, 6)):
    x, weight = gaussian(*shape, device="cuda"), gaussian(shape[-1], device="cuda")
    found = [rms_norm(x, weight, 1e-6), *rms_norm(x, weight, 1e-6, x)]
    for activate in (silu_and_mul, gelu_tanh_and_mul):
        leaf = x.clone().requires_grad_()
        out = activate(leaf)
        out.backward(out.detach())
        found += out, leaf.grad
    assert all(tensor.cpu().isfinite().all() for tensor in found)
print("workload finished")
