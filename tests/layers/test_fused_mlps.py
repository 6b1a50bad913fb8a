"""An MLP that is not compiled has its GEMM do the activation, only where nothing can tell."""

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from kernel_routes import ops, tiles
from kernel_routes.cuda import device
from kernel_routes.errors import RouteError
from kernel_routes.layers.fusion import mlp
from kernel_routes.layers.linear import layer as linear
from kernel_routes.layers.norm import layer
from support import gpus
from support.packed_route import attach
from support.tensors import assert_same_bits, gaussian

WEIGHT, X = gaussian(64, 256, scale=0.02), gaussian(3, 256)
EXPECTED = ops.silu_and_mul(ops.plain_linear(X, WEIGHT))


class Gemm(nn.Module):
    def forward(self, x):
        self.width = (out := linear.try_linear(self, x, None)).shape[1]
        return out


class Activation(nn.Module):
    def forward(self, x):
        return layer.forward(None, self, x)


class Qwen3MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.act_fn = Gemm(), Activation()
        self.gate_up_proj.weight = nn.Parameter(WEIGHT.clone(), requires_grad=False)
        self.route = attach(self.gate_up_proj)
        self.activation = layer.RoutedActivation(self.act_fn, X.dtype, X.device, False)
        mlp.fuse(self, self.activation, is_compiled=False)

    def forward(self, x):
        return self.act_fn(self.between(self.gate_up_proj(x)))

    def between(self, x):
        return x


class UnknownMLP(Qwen3MLP): ...


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def test_both_layers_count_the_call_and_the_gemm_alone_stays_as_it_was():
    block = Qwen3MLP()
    assert_same_bits(block(X), EXPECTED)
    assert block.gate_up_proj.width == 32
    assert (linear.find(block.gate_up_proj).calls, block.activation.calls) == (1, 1)
    assert_same_bits(block.gate_up_proj(X), ops.plain_linear(X, WEIGHT))


def test_it_follows_an_update():
    block, new = Qwen3MLP(), gaussian(64, 256, scale=0.02, seed=5)
    block(X)
    block.gate_up_proj.weight.copy_(new)
    assert_same_bits(block(X), ops.silu_and_mul(ops.plain_linear(X, new)))


@pytest.mark.parametrize("reader", ["hook", "pre-hook", "adapter", "class", "unpacked", "compiler"])
def test_whatever_may_read_the_gemm_sees_all_of_it(reader, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", str(int(reader == "unpacked")))
    block = UnknownMLP() if reader == "class" else Qwen3MLP()
    gemm = block.gate_up_proj
    if reader == "hook":
        gemm.register_forward_hook(lambda *_: None)
    elif reader == "pre-hook":
        block.act_fn.register_forward_pre_hook(lambda *_: None)
    elif reader == "adapter":
        block.gate_up_proj = nn.Sequential(gemm)
    elif reader == "compiler":
        block = torch.compile(block, backend="eager", fullgraph=True)
    assert_same_bits(block(X), EXPECTED)
    assert gemm.width == 64


def test_a_known_class_that_has_changed_is_an_error():
    block = Qwen3MLP()
    block.between = torch.clone
    with pytest.raises(RouteError, match="does not hand its gate_up_proj straight"):
        block(X)
    assert block.gate_up_proj(X).shape == (3, 64)


@pytest.mark.parametrize(("arch", "is_fused"), [(89, False), (90, True)])
def test_only_a_gpu_with_such_kernels_fuses(arch, is_fused, monkeypatch):
    block = Qwen3MLP()
    gpus.pretend(monkeypatch, tiles.TABLE[arch].example)
    monkeypatch.setattr(device, "index_of", lambda _: 0)
    assert bool(mlp.gemm_of(block, is_compiled=False)) == is_fused
