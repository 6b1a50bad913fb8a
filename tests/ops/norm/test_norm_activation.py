"""`rms_norm` and the gated activations: the CPU path, the emulated kernels, and the GPU."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from kernel_routes.kernels.norm import rms_norm as norm_kernel
from kernel_routes.kernels.norm import rms_norm_backward
from kernel_routes.kernels.rows import Layout
from kernel_routes.ops import gelu_tanh_and_mul, pack, packed_linear, rms_norm, silu_and_mul
from kernel_routes.ops.gated_silu import gated_silu
from support import gpus
from support.graphs import capture
from support.tensors import assert_same_bits, gaussian, inside_nans, relative_error

EPS = 1e-6
FULL = pytest.mark.full
BF16, FP16 = torch.bfloat16, torch.float16
BOTH_DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
TORCH_GATES = {silu_and_mul: silu, gelu_tanh_and_mul: lambda x: gelu(x, approximate="tanh")}
BOTH_GATES = pytest.mark.parametrize("activate", TORCH_GATES)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request, monkeypatch):
    if request.param == "emulated":
        gpus.emulate(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


def operands(*shape, **where):
    """x, weight and residual."""
    return [gaussian(*s, seed=i, **where) for i, s in enumerate((shape, shape[-1:], shape))]


def exact_norm(x, weight, zero_centered=False):
    x, weight = x.double(), weight.double()
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * (weight + zero_centered)


def torch_activation(activate):
    return lambda x: TORCH_GATES[activate](x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def with_gradients(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outs = function(*leaves)
    outs = outs if isinstance(outs, tuple) else (outs,)
    seeds = [gaussian(*out.shape, seed=9 + i).to(out) for i, out in enumerate(outs)]
    return [*(out.detach() for out in outs), *torch.autograd.grad(outs, leaves, seeds)]


def block(x, weight, residual):
    out, total = rms_norm(x, weight, EPS, residual)
    return silu_and_mul(out), gelu_tanh_and_mul(rms_norm(total, weight, EPS, zero_centered=True))


@BOTH_DTYPES
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 300])  # eps counts; squares overflow FP16.
def test_every_value_of_a_norm_is_float64s_rounded_once(dtype, zero_centered, scale, device):
    x, weight, _ = operands(9, 4096, device=device, dtype=dtype)
    out = rms_norm(x * scale, weight, EPS, zero_centered=zero_centered)
    exact, kind = exact_norm(x * scale, weight, zero_centered), torch.finfo(dtype)
    half_a_step = kind.eps / 2 * exact.abs().clamp(min=kind.smallest_normal)
    assert ((out.double() - exact).abs() <= 1.001 * half_a_step).all()


@pytest.mark.usefixtures("emulate_on_the_cpu")
@pytest.mark.parametrize(
    ("columns", "dtype"),
    [
        (128, BF16),
        (2560, BF16),
        pytest.param(576, FP16, marks=FULL),
        *(pytest.param(n, BF16, marks=FULL) for n in (1, 24, 1001, 4096, 16384, 32768)),
    ],
    ids=str,
)
def test_the_norm_kernel_gives_the_cpu_paths_bits(columns, dtype, device):
    x, weight, residual = inputs = operands(11, columns, dtype=dtype)
    x[3], weight[0] = 0, -0.0
    there = [tensor.to(device) for tensor in inputs]
    expected = [torch.empty_like(x) for _ in range(3)]
    norm_kernel.fill_on_cpu(expected[:2], x, weight, EPS, residual, True)
    norm_kernel.fill_on_cpu(expected[2:], x, weight, EPS, None, False)
    found = *rms_norm(*there[:2], EPS, there[2], zero_centered=True), rms_norm(*there[:2], EPS)
    for ours, wanted in zip(found, expected, strict=True):
        assert_same_bits(ours.cpu(), wanted)


def test_adding_inside_the_norm_is_adding_first_and_changes_no_operand(anywhere):
    x, weight, residual = inputs = operands(5, 2560, device=anywhere)
    out, total = rms_norm(x, weight, EPS, residual)
    assert_same_bits(total, x + residual)
    assert_same_bits(out, rms_norm(x + residual, weight, EPS))
    for pair in zip(inputs, operands(5, 2560, device=anywhere), strict=True):
        assert_same_bits(*pair)


def test_a_row_keeps_its_bits_in_any_batch_even_beside_nan(anywhere):
    x, weight, residual = operands(37, 128, device=anywhere)
    x[2] = float("nan")
    whole = block(x, weight, residual)
    assert all(out[2].isnan().all() for out in whole)
    for rows in (slice(36, 37), slice(3, 20), slice(0, 0), 5):
        for found, expected in zip(block(x[rows], weight, residual[rows]), whole, strict=True):
            assert_same_bits(found, expected[rows])


VIEWS = {
    "heads": (lambda x: inside_nans(x.flatten(1), 64, 8).view(x.shape), False),
    "unaligned": (lambda x: inside_nans(x.flatten(1), 3, 2).view(x.shape), False),
    "heads first": (lambda x: x.transpose(0, 2).contiguous().transpose(0, 2), True),
    "columns apart": (lambda x: x.repeat_interleave(2, -1)[..., ::2], True),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_gives_the_bits_of_its_copy(name, anywhere):
    (x, weight, residual), (view, is_copied) = operands(3, 2, 5, 128, device=anywhere), VIEWS[name]
    assert Layout(view(x)).needs_copy == is_copied
    expected = *rms_norm(x, weight, EPS, residual), silu_and_mul(x)
    for a, b in ((view(x), residual), (x, view(residual))):
        found = *rms_norm(a, view(weight.expand(x.shape))[0, 0, 0], EPS, b), silu_and_mul(a)
        for pair in zip(found, expected, strict=True):
            assert_same_bits(*pair)


@BOTH_GATES
@pytest.mark.parametrize(
    ("columns", "dtype"), [(1376, BF16), pytest.param(1371, FP16, marks=FULL)], ids=str
)
def test_an_activation_and_its_gradient_are_as_accurate_as_torchs(
    activate, columns, dtype, anywhere
):
    x, stock = (
        gaussian(3, 2 * columns, scale=3, device=anywhere, dtype=dtype),
        torch_activation(activate),
    )
    results = with_gradients(activate, x), with_gradients(stock, x)
    for ours, theirs, exact in zip(*results, with_gradients(stock, x.double()), strict=True):
        assert relative_error(ours, exact) <= 1.02 * relative_error(theirs, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_silu_has_torchs_bits_for_every_value(dtype):
    gate = torch.arange(2**16, device="cuda").to(torch.int16).view(dtype)
    out, expected = silu_and_mul(torch.cat((gate, torch.ones_like(gate)))), silu(gate)
    assert torch.equal(out.isnan(), expected.isnan())
    assert_same_bits(out[~out.isnan()], expected[~out.isnan()])


@BOTH_GATES
def test_the_activation_of_every_finite_value(activate, anywhere):
    gate = torch.arange(2**16).to(torch.int16).view(BF16)
    gate = gate[gate.isfinite()].view(30, -1).to(anywhere)
    ones = torch.ones_like(gate)
    out = activate(torch.cat((gate, ones), 1))
    exact = TORCH_GATES[activate](gate.double())
    torch.testing.assert_close(out.double(), exact, rtol=2**-8 * 1.01, atol=1e-12)
    if activate is silu_and_mul:  # So an MLP with separate projections agrees.
        assert_same_bits(out, gated_silu(gate, ones))


@pytest.mark.parametrize(
    ("shape", "zero_centered", "count"),
    [((7, 9, 200), False, 2), ((7, 9, 200), True, 3), ((9, 2560), False, 3), ((5, 1001), True, 2)],
)
def test_the_norms_gradients_against_float64_and_again(
    shape, zero_centered, count, anywhere, monkeypatch
):
    """With a count of 3, there is a residual."""
    monkeypatch.setattr(rms_norm_backward, "_MOST_THREADS", 512)  # Each then takes several rows.

    def ours(x, weight, residual=None):
        return rms_norm(x, weight, EPS, residual, zero_centered=zero_centered)

    def exact(x, weight, residual=None):
        total = x if residual is None else x + residual
        out = exact_norm(total, weight, zero_centered)
        return out if residual is None else (out, total)

    inputs = operands(*shape, device=anywhere)[:count]
    found, again = with_gradients(ours, *inputs), with_gradients(ours, *inputs)
    expected = with_gradients(exact, *(tensor.double() for tensor in inputs))
    for first, second, wanted in zip(found, again, expected, strict=True):
        assert relative_error(first, wanted) < 2**-8
        assert_same_bits(first, second)


def test_the_norms_gradients_follow_views_and_an_empty_batch(anywhere):
    x, weight, _ = operands(5, 3, 128, device=anywhere)
    heads = torch.cat((x, x), dim=1)[:, :3]

    def of_the_sum(x, *, is_dense):
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        ones = torch.ones_like(x) if is_dense else x.new_ones(()).expand(x.shape)
        return torch.autograd.grad(rms_norm(*leaves, EPS), leaves, ones)

    for pair in zip(of_the_sum(heads, is_dense=False), of_the_sum(x, is_dense=True), strict=True):
        assert_same_bits(*pair)
    assert not of_the_sum(x[:0], is_dense=True)[1].any()


@pytest.mark.parametrize("which", range(3))
def test_one_operand_alone_gets_its_gradient(which):
    inputs = operands(4, 64)
    expected = with_gradients(block, *inputs)[2 + which]
    found = with_gradients(lambda t: block(*inputs[:which], t, *inputs[which + 1 :]), inputs[which])
    assert_same_bits(found[2], expected)


def test_compiled_or_under_autocast_they_give_the_same_bits():
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (12, 5):
        inputs = operands(tokens, 64)
        expected = with_gradients(block, *inputs)
        for pair in zip(with_gradients(compiled, *inputs), expected, strict=True):
            assert_same_bits(*pair)
    with torch.autocast("cpu", BF16):
        found = block(*(tensor.float() for tensor in inputs))
    for pair in zip(found, expected, strict=False):
        assert_same_bits(*pair)


def test_the_ops_are_registered_correctly():
    x, weight, residual = operands(3, 64)
    torch.library.opcheck(torch.ops.kernel_routes.rms_norm, (x, weight, EPS, residual, False))
    torch.library.opcheck(torch.ops.kernel_routes.act_and_mul, (x, True, None))


@pytest.mark.gpu
def test_a_graph_of_dependent_launches_follows_its_inputs_and_weights():
    """Any read ahead of the kernel that writes it would show against the steps run apart."""
    x, weight, residual = operands(4, 4096, device="cuda")
    up, down = (pack(gaussian(n, 4096, scale=0.02, device="cuda")) for n in (8192, 4096))

    def layers(after_each=lambda out: out):
        out, total = x, residual
        for _ in range(3):
            out, total = after_each(rms_norm(out, after_each(weight + 1), EPS, total))
            inner = after_each(silu_and_mul(after_each(packed_linear(out, up))))
            out = after_each(packed_linear(inner, down))
        return out, total

    replay = capture(layers)
    for _ in range(64):
        for tensor in (x, weight, residual):
            tensor.normal_()
        expected = layers(lambda out: torch.cuda.synchronize() or out)
        for pair in zip(replay(), expected, strict=True):
            assert_same_bits(*pair)


def test_bad_arguments_are_named():
    x, weight, residual = operands(3, 64)
    wide = x.new_zeros(32769)
    for error, message, call in (
        (TypeError, "bfloat16 or float16", lambda: rms_norm(x.float(), weight.float(), EPS)),
        (TypeError, "weight is torch.float32", lambda: rms_norm(x, weight.float(), EPS)),
        (ValueError, r"weight has shape \[63\]", lambda: rms_norm(x, weight[1:], EPS)),
        (ValueError, "residual has shape", lambda: rms_norm(x, weight, EPS, residual[:1])),
        (ValueError, "eps must be", lambda: rms_norm(x, weight, -1.0)),
        (ValueError, "32,768 values", lambda: rms_norm(wide, wide, EPS)),
        (ValueError, "must be even", lambda: silu_and_mul(x[:, 1:])),
        (ValueError, "one dimension", lambda: gelu_tanh_and_mul(x[0, 0])),
    ):
        with pytest.raises(error, match=message):
            call()
