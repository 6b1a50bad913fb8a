"""A traced run of routed layers becomes one op, with the bits and the calls of the layers."""

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.layers.fusion import graph
from kernel_routes.layers.fusion.activated_gemm import ActivatedGemm
from kernel_routes.layers.fusion.chain import CHAIN_OP
from kernel_routes.layers.linear import layer as linear
from kernel_routes.layers.norm.layer import RoutedActivation, RoutedNorm
from kernel_routes.ops import library
from support import gpus
from support.packed_route import attach, layer_of
from support.tensors import assert_same_bits, gaussian

WIDTH = 1024


class Block:
    def __init__(self, device="cpu", inner=256, seed=0, eps=1e-6, is_fused=True):
        shapes = (2 * inner, WIDTH), (WIDTH, inner)
        modules = [layer_of(gaussian(*s, scale=0.02, seed=seed, device=device)) for s in shapes]
        self.route = attach(*modules)
        self.up, self.down = map(linear.routed, modules)
        for layer in (self.up, self.down):
            layer.stock = lambda module, x, bias: torch.nn.functional.linear(x, module.weight, bias)
        self.bias = gaussian(WIDTH, seed=seed, device=device)
        self.first, self.second = (
            RoutedNorm(layer_of(gaussian(WIDTH, seed=seed + i, device=device)), device, eps, False)
            for i in (1, 2)
        )
        self.act = RoutedActivation(torch.nn.Module(), torch.bfloat16, device, False)
        if is_fused:
            ActivatedGemm(self.up, self.act)

    def calls(self):
        return [each.calls for each in (self.first, self.up, self.act, self.down, self.second)]

    def mlp(self, x):
        inner = self.act.forward(gemm(self.up, x))
        return gemm(self.down, inner, self.bias)


def gemm(layer, x, bias=None):
    return linear.LINEAR_OP(x, layer.key, bias, layer.rows, False)


def as_in_vllm(block, x, residual):
    x, residual = block.first.forward(x, residual)
    return block.second.forward(block.mlp(x), residual)


def as_in_transformers(block, x, residual):
    """With a batch dimension, which the linear layers drop, and adds of its own."""
    stream = residual.unsqueeze(0) + x.unsqueeze(0)
    x = block.mlp(block.first.forward(stream).view(-1, WIDTH))
    stream = stream + x.view(1, -1, WIDTH)
    return block.second.forward(stream), stream


def with_a_reader_between(block, x, residual):
    x, residual = block.first.forward(x, residual)
    out = block.mlp(x)
    return *block.second.forward(out, residual), out


def with_a_reader_of_the_first_sum(block, x, residual):
    x, residual = block.first.forward(x, residual)
    return *block.second.forward(block.mlp(x), residual), residual


def with_a_write_between(block, x, residual):
    x, residual = block.first.forward(x, residual)
    x = block.mlp(x)
    residual.mul_(2)
    return block.second.forward(x, residual)


def with_another_residual(block, x, residual):
    other = -residual
    return block.second.forward(block.mlp(block.first.forward(x, residual)[0]), other)


def with_rows_regrouped(block, x, residual):
    return (block.act.forward(gemm(block.up, x).view(-1, 128)),)


def compiled(function):
    """Also gives the number of layers in each chain, once it has been called."""
    lengths = []

    def backend(traced, _):
        graph.fuse_adds(traced)
        graph.fuse_chains(traced)
        traced.graph.lint()
        chains = traced.graph.find_nodes(op="call_function", target=CHAIN_OP)
        lengths[:] = [len(node.args[2]) for node in chains]
        return traced

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True), lengths


def assert_equals_the_layers(fused, function, block, tokens=3):
    x, residual = (gaussian(tokens, WIDTH, seed=i, device=block.bias.device) for i in (3, 4))
    for tensor in (x, residual):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    for pair in zip(fused(block, x, residual), function(block, x, residual), strict=True):
        assert_same_bits(*pair)


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    monkeypatch.setattr(library, "_plans", {})
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (as_in_vllm, [5]),
        (as_in_transformers, [5]),
        (with_a_reader_between, [4]),
        (with_a_reader_of_the_first_sum, [4]),
        (with_a_write_between, [4]),
        (with_another_residual, [4]),
        (with_rows_regrouped, []),
    ],
)
def test_a_chain_ends_where_anything_else_could_tell(function, expected):
    fused, lengths = compiled(function)
    assert_equals_the_layers(fused, function, Block())
    assert lengths == expected


@pytest.mark.parametrize("path", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_like_layers_share_plans_and_keep_their_own_weights_and_counts(path, monkeypatch):
    device = torch.device("cuda" if path == "cuda" else "cpu")
    blocks = [Block(device, 1024 if path == "cuda" else 256, seed) for seed in (0, 5)]
    if path == "emulated":
        gpus.emulate(monkeypatch)
    fused, _ = compiled(as_in_transformers)
    for tokens in (3, 2):
        for block in blocks:
            assert_equals_the_layers(fused, as_in_transformers, block, tokens)
    assert [block.calls() for block in blocks] == [[4] * 5] * 2

    for kind in (linear.RoutedLinear, RoutedNorm, RoutedActivation):
        monkeypatch.setattr(kind, "find_plan", None)  # No layer looks for a plan any more.
    x = gaussian(2, WIDTH, device=device)
    fused(blocks[0], x, -x)


@pytest.mark.parametrize("keeps", ["0", "1"])
@pytest.mark.parametrize("tokens", [3, 40])
def test_unlike_layers_do_not_share_plans(keeps, tokens, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", keeps)
    fused, _ = compiled(as_in_vllm)
    for block in (Block(), Block(inner=128), Block(eps=0.5)):
        assert_equals_the_layers(fused, as_in_vllm, block, tokens)


def test_the_engine_gets_a_matrix_as_it_would_without_the_chain(monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", "1")
    fused, _ = compiled(as_in_transformers)
    block = Block()
    stock = block.up.stock
    shapes = []

    def record(module, x, bias):
        shapes.append(x.shape)
        return stock(module, x, bias)

    block.up.stock = record
    assert_equals_the_layers(fused, as_in_transformers, block, 40)
    assert shapes == [(40, WIDTH)] * 2


def test_a_planned_chain_follows_an_update():
    fused, _ = compiled(as_in_vllm)
    block, cold = Block(), Block()
    assert_equals_the_layers(fused, as_in_vllm, block)
    for each in (block, cold):
        each.down.module.weight.copy_(gaussian(WIDTH, 256, scale=0.02, seed=5))
    assert_equals_the_layers(fused, lambda _, *inputs: as_in_vllm(cold, *inputs), block)


def test_a_gemm_does_its_activation_only_where_the_two_are_fused():
    fused, _ = compiled(as_in_vllm)
    with_fusion, without = Block(), Block(is_fused=False)
    for block in (with_fusion, without):
        assert_equals_the_layers(fused, as_in_vllm, block)
        assert block.calls() == [2] * 5
    assert with_fusion.act.fusion.has_run
