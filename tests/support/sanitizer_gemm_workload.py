"""The deterministic ops' kernels on ragged shapes."""

import torch

from kernel_routes.ops import deterministic_ffn, deterministic_linear
from support.ffn import output_and_gradients
from support.tensors import gaussian

for tokens, hidden, inner in ((37, 136, 1096), (200, 264, 72), (35, 77, 1031)):
    shapes = [(tokens, hidden)] * 2 + [(inner, hidden)] * 2 + [(hidden, inner)]
    tensors = [gaussian(*shape, scale=0.1, device="cuda") for shape in shapes]
    found = output_and_gradients(deterministic_ffn, *tensors)
    found.append(deterministic_linear(*tensors[1:3], gaussian(inner, device="cuda")))
    assert all(torch.isfinite(tensor.cpu()).all() for tensor in found)
print("workload finished")
