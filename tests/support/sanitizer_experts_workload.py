"""The experts' kernels on ragged shapes, with batches that take each of them."""

import torch

from kernel_routes.ops import fused_experts
from support.experts import batch_for, packed, weights_for
from support.tensors import gaussian

EXPERTS, HIDDEN, INNER = 3, 592, 80  # The first GEMM goes round the longest ring.
plain = weights_for(EXPERTS, HIDDEN, INNER, "cuda")
forms, bias = (plain, packed(plain)), gaussian(EXPERTS, HIDDEN, device="cuda")
for tokens in (1, 3, 10, 30, 60, 90, 350):
    x, weights, ids = batch_for(tokens, HIDDEN, EXPERTS, 2, "cuda", skew=2)
    ids[-1, -1] = -1
    for w13, w2 in forms:
        assert fused_experts(x, w13, w2, weights, ids, w2_bias=bias).cpu().isfinite().all()
# With most experts on other ranks, a batch that has to be sorted still takes the narrow kernel.
x, weights, ids = batch_for(20, HIDDEN, 4 * EXPERTS, 2, "cuda")
expert_map = torch.arange(4 * EXPERTS, device="cuda") % (EXPERTS + 1) - 1
for w13, w2 in forms:
    assert fused_experts(x, w13, w2, weights, ids, expert_map).cpu().isfinite().all()
print("workload finished")
