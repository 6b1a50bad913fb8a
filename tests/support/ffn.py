import torch

from support.tensors import gaussian


def tensors_for(tokens, device, dtype=torch.bfloat16):
    """The output's gradient, x, and the gate, up and down weights."""
    hidden, inner = (1024, 2176) if device == "cuda" else (72, 384)
    shapes = [(*tokens, hidden)] * 2 + [(inner, hidden)] * 2 + [(hidden, inner)]
    return [
        gaussian(*shape, scale=1 if i < 2 else 0.05, seed=i, device=device, dtype=dtype)
        for i, shape in enumerate(shapes)
    ]


def output_and_gradients(function, gradient, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, gradient)]
