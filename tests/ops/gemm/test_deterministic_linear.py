import pytest
import torch
from torch.nn.functional import linear

from kernel_routes.ops import deterministic_linear, join_partials, plain_linear
from kernel_routes.routes.deterministic_linear.check import in_shards
from support.tensors import assert_same_bits, exact_linear, gaussian, inside_nans, relative_error

BOTH_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
BATCHES = (1, 7, 16, 17, 32, 33, 64, 128, 513, 2048)


def operands(tokens, rows, columns, device, dtype=torch.bfloat16):
    x, weight = gaussian(tokens, columns), gaussian(rows, columns, scale=0.02, seed=1)
    return [tensor.to(device, dtype) for tensor in (x, weight, gaussian(rows, seed=2))]


def gradients(function, gradient, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    function(*leaves).backward(gradient)
    return [leaf.grad for leaf in leaves]


@BOTH_DTYPES
def test_a_row_keeps_its_bits_in_any_batch_place_and_sharding(dtype, device):
    for shape in [(4096, 12288), (1032, 4224)] if device == "cuda" else [(16, 384)]:
        x, weight, bias = operands(2048, *shape, device, dtype)
        whole = deterministic_linear(x, weight, bias)
        unrounded = deterministic_linear(x, weight, bias, out_dtype=torch.float32)
        assert_same_bits(unrounded.to(dtype), whole)
        assert_same_bits(plain_linear(x[:5], weight, bias), whole[:5])
        for tokens in BATCHES:
            rows = torch.randperm(2048, generator=torch.Generator().manual_seed(tokens))[:tokens]
            out = deterministic_linear(x[rows], weight, bias, out_dtype=torch.float32)
            assert_same_bits(out, unrounded[rows])
            for shards in (1, 2, 4, 8):
                assert_same_bits(in_shards(x[rows], weight, shards, bias), whole[rows])


@BOTH_DTYPES
def test_outputs_and_gradients_are_as_accurate_as_torch(dtype, device):
    cases = [(1, 4096, 4096), (513, 4096, 12288)] if device == "cuda" else [(40, 200, 1000)]
    for tokens, rows, columns in [*cases, (130, 77, 1001)]:
        tensors = operands(tokens, rows, columns, device, dtype)
        gradient = gaussian(tokens, rows, seed=3, device=device, dtype=dtype)
        exact, stock, ours = (
            [function(*inputs[1:]), *gradients(function, *inputs)]
            for function, inputs in (
                (exact_linear, [tensor.double() for tensor in (gradient, *tensors)]),
                (linear, [gradient, *tensors]),
                (deterministic_linear, [gradient, *tensors]),
            )
        )
        for found, theirs, expected in zip(ours, stock, exact, strict=True):
            assert relative_error(found, expected) <= 1.1 * relative_error(theirs, expected)


@pytest.mark.parametrize("shape", [(3, 72, 200), (72, 136, 264), (45, 19, 77), (1, 1, 1)])
def test_no_layout_changes_a_bit_of_the_output_or_the_gradients(shape, device):
    x, weight, bias = operands(*shape, device)
    gradient = gaussian(*shape[:2], seed=3, device=device)

    def run(layout):
        inputs = layout(x), layout(weight), bias
        found = gradients(deterministic_linear, layout(gradient), *inputs)
        return [deterministic_linear(*inputs), *found]

    expected = run(lambda t: t)
    for layout in (
        lambda t: t.T.contiguous().T,
        lambda t: inside_nans(t, 3, 2),
        lambda t: inside_nans(t.T, 1, 0).T,
        lambda t: t.repeat_interleave(2, 1)[:, ::2],
    ):
        for found, wanted in zip(run(layout), expected, strict=True):
            assert_same_bits(found, wanted)


@pytest.mark.parametrize("stored_transposed", [False, True])
def test_autograd_keeps_the_weight_gradient_with_no_copy(stored_transposed, device):
    x, weight, _ = operands(40, 24, 64, device)
    parameter = torch.nn.Parameter(weight.T.contiguous() if stored_transposed else weight)
    written = []
    parameter.register_hook(lambda gradient: written.append(gradient.data_ptr()))
    deterministic_linear(x, parameter.T if stored_transposed else parameter).sum().backward()
    assert parameter.grad.stride() == parameter.stride()
    assert written == [parameter.grad.data_ptr()]


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3)])
def test_any_leading_dimensions(leading, device):
    x, weight = gaussian(*leading, 32, device=device), gaussian(8, 32, seed=1, device=device)
    gradient = gaussian(*leading, 8, seed=2, device=device)
    torch.testing.assert_close(deterministic_linear(x, weight), linear(x, weight))
    torch.testing.assert_close(
        *(gradients(f, gradient, x, weight) for f in (deterministic_linear, linear))
    )


def test_compiled_it_gives_the_same_bits(device):
    x, weight, bias = operands(40, 24, 64, device)
    compiled = torch.compile(deterministic_linear, backend="aot_eager", fullgraph=True)
    for rows in (x, x[:3]):
        tensors = gaussian(len(rows), 24, device=device), rows, weight, bias
        for pair in zip(
            *(gradients(f, *tensors) for f in (compiled, deterministic_linear)), strict=True
        ):
            assert_same_bits(*pair)
    arguments = (x, [weight], [None], [0], [0], bias, [False], 8, False)
    torch.library.opcheck(torch.ops.kernel_routes.linear, arguments, test_utils="test_faketensor")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 100, 300])
def test_changing_inputs_under_graph_replay(tokens):
    x, weight, bias = operands(tokens, 1024, 4096, "cuda")
    deterministic_linear(x, weight, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = deterministic_linear(x * 2, weight, bias)
    for _ in range(64):
        x.normal_()
        out.fill_(float("nan"))
        graph.replay()
        assert_same_bits(out, plain_linear(x * 2, weight, bias))


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"shards": 3}, 128, "1, 2, 4 or 8"),
        ({"shards": 2}, 96, "192 columns.*multiple of 128"),
        ({"shards": 2, "bias": gaussian(8)}, 64, "deterministic_all_reduce"),
        ({"shards": 2, "out_dtype": torch.bfloat16}, 64, "FP32 partial"),
        ({"out_dtype": torch.float16}, 64, "out_dtype"),
        ({"bias": gaussian(9)}, 64, "bias has shape"),
    ],
)
def test_bad_arguments_are_named(options, columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        deterministic_linear(gaussian(2, columns), gaussian(8, columns), **options)


def test_rounded_partial_sums_are_refused():
    with pytest.raises(TypeError, match="must be float32"):
        join_partials(gaussian(2, 3, 8), torch.bfloat16)
