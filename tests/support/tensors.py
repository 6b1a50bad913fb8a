import torch


def gaussian(*shape, scale=1.0, seed=0, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return (scale * torch.randn(shape, generator=generator)).to(dtype).to(device)


def weight_with_escapes(rows, columns, seed=0, device="cpu"):
    """Gaussian, with a zero row, and scattered values far below and above the window."""
    weight = gaussian(rows, columns, scale=0.02, seed=seed)
    weight[rows // 2] = 0
    weight[::5, ::77] *= 2**-20
    weight[::11, 3::131] *= 2**6
    return weight.to(device)


def poisoned(x, columns, fp32=False):
    """An output for x's rows, in which any value that a kernel leaves unwritten shows."""
    return x.new_full((len(x), columns), float("nan"), dtype=torch.float32 if fp32 else x.dtype)


def bits(tensor):
    return tensor.contiguous().view({2: torch.int16, 4: torch.int32}[tensor.element_size()])


def assert_same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    differing = int((bits(a) != bits(b)).sum())
    assert differing == 0, f"{differing} of {a.numel()} values differ"


def exact_linear(x, weight, bias=None):
    out = x.double() @ weight.double().T
    return out if bias is None else out + bias.double()


def relative_error(out, exact):
    return float((out.double() - exact).norm() / exact.norm())


def inside_nans(matrix, offset, padding):
    """The same values as a view with NaNs all around, so that any stray read shows."""
    rows, columns = matrix.shape
    storage = matrix.new_full((rows + 2, offset + columns + padding), float("nan"))
    view = storage[1:-1, offset : offset + columns]
    view.copy_(matrix)
    return view
