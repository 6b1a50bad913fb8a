"""Eager calls go round the dispatcher by a plan, and must not be told apart from the op."""

import gc
import itertools
import math
import weakref
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kernel_routes import ops, tiles
from kernel_routes.cuda import launch
from kernel_routes.errors import ConfigError
from kernel_routes.kernels.gemm import cublas, heuristics, runtime
from kernel_routes.ops import library, pack, packed_linear, repack
from kernel_routes.ops.linear import layer_gemm
from support import gpus
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    relative_error,
    weight_with_escapes,
)

ROWS, COLUMNS = 36, 512
CALLS = {
    "packed_linear": lambda x, w: packed_linear(x, pack(w), w[:, 0]),
    "plain_linear": lambda x, w: ops.plain_linear(x, w),
    "deterministic_linear": lambda x, w: ops.deterministic_linear(x, pack(w), shards=2),
    "aux_gemv": lambda x, w: ops.aux_gemv(x, [w, pack(w), w], [torch.float32] * 3)[1],
    "deterministic_ffn": lambda x, w: ops.deterministic_ffn(x, w, -w, w.T.contiguous()),
    "gated_residual_down": lambda x, w: ops.gated_residual_down(x, w, 4, 32)[1],
    "gated_residual_mix": lambda x, w: ops.gated_residual_mix(x, x[..., :ROWS], w, 4),
    "join_partials": lambda x, w: ops.join_partials(torch.stack((x, x)).float(), x.dtype, w[0]),
    "topk": lambda x, w: ops.topk(x[0].float(), x[0, :, 0].gt(0).long() * 99 + 9, 8),
}


@pytest.fixture
def weight(device, emulate_on_the_cpu):
    return weight_with_escapes(ROWS, COLUMNS, device=device)


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_one_plan_serves_new_operands_with_the_ops_bits(call, tokens, weight, device, monkeypatch):
    xs = [gaussian(1, tokens, COLUMNS, seed=seed, device=device) for seed in (1, 2)]
    first, other = call(xs[0], weight), gaussian(ROWS, COLUMNS, scale=0.02, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(launch, "prepare", None)
        found = call(xs[1], other)
    assert not torch.equal(found, first)
    monkeypatch.setattr(library, "is_traced", lambda: True)
    assert_same_bits(found, call(xs[1], other))


@pytest.mark.parametrize("tokens", [2, 40])
def test_another_layout_gets_a_plan_and_checks_of_its_own(tokens, weight, device, monkeypatch):
    monkeypatch.setattr(heuristics, "_SCRATCH_BYTES", 100_000)
    if device == "cpu":  # Torch has no FP32 result from BF16 operands there, as before sm_80.
        monkeypatch.setattr(cublas, "_MIN_ARCH_FOR_FP32_OUTPUT", math.inf)
    weight = torch.cat([weight] * 4)  # Two bands.
    packed, x = pack(weight), gaussian(tokens, COLUMNS, device=device)
    expected, bias = ops.deterministic_linear(x, weight, weight[:, 0]), weight[:, 0]
    for same in (x, inside_nans(x, 1, 0), x.T.contiguous().T, x[None]):
        assert_same_bits(ops.deterministic_linear(same, packed, bias).view_as(expected), expected)
        assert relative_error(packed_linear(same, packed, bias), expected.double()) < 2**-8
    assert packed_linear(x[:0], packed).shape == (0, len(weight))
    with pytest.raises(ValueError, match=r", 512\]"):
        packed_linear(x[:, :64].contiguous(), packed)
    with pytest.raises(ValueError, match=r"bias has shape \[8\]"):
        packed_linear(x, packed, gaussian(8, device=device))
    assert packed_linear(x.requires_grad_(), packed).grad_fn is not None


def test_layouts_of_one_size_keep_a_plan_each(weight, device, monkeypatch):
    x = gaussian(ROWS, COLUMNS, device=device)
    pairs = [(x, weight), (weight, weight), (x.T.contiguous().T, weight), (x.half(), weight.half())]
    pairs.append((x.view(2 * ROWS, -1), weight.view(2 * ROWS, -1)))
    for _ in range(2):
        for pair in pairs:
            assert relative_error(ops.plain_linear(*pair), exact_linear(*pair)) < 2**-8
        monkeypatch.setattr(launch, "prepare", None)
    with pytest.raises(TypeError, match="but x is"):
        ops.plain_linear(x, weight.half())


@torch.no_grad()
def test_a_layers_plans_tell_its_layouts_and_weights_apart(weight, device, monkeypatch):
    x, bias = gaussian(2, COLUMNS, device=device), weight[:, 0]
    xs = x, x[:1], inside_nans(x, 1, 0), x.T.contiguous().T, x[None]
    cases = [*itertools.product(xs, (weight, weight[:16]), (None, bias, bias.contiguous()))]
    for sign in (1, -1):  # The second time, other layers of the same plan keys.
        for same, plain, added in cases:
            added = None if added is None else added[: len(plain)]
            found = layer_gemm(same, pack(sign * plain), added, False, 8)
            assert_same_bits(found, ops.deterministic_linear(same, sign * plain, added))
        monkeypatch.setattr(runtime, "prepare", None)
    with pytest.raises(TypeError, match="but x is"):
        layer_gemm(x.half(), pack(weight), None, False, 8)


class EnginesParameter(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def test_an_engines_class_of_parameter_has_a_plan_for_each_layout(weight, device, monkeypatch):
    x = gaussian(2, COLUMNS, device=device)
    weights = weight, weight[:16], weight.T.contiguous().T
    for _ in range(2):
        for plain in weights:
            found = ops.plain_linear(x, EnginesParameter(plain, requires_grad=False))
            assert_same_bits(found, ops.plain_linear(x, plain))
        monkeypatch.setattr(launch, "prepare", None)


def test_a_layers_plan_is_not_used_for_an_input_that_needs_a_gradient(device):
    packed, x = pack(gaussian(ROWS, COLUMNS, device=device)), gaussian(2, COLUMNS, device=device)
    assert layer_gemm(x, packed, None, False, 8).grad_fn is None
    assert layer_gemm(x.requires_grad_(), packed, None, False, 8).grad_fn is not None


def test_a_layer_leaves_gradients_and_traces_to_the_dispatcher(device):
    packed, x = pack(gaussian(ROWS, COLUMNS, device=device)), gaussian(2, COLUMNS, device=device)
    gemm = partial(layer_gemm, weight=packed, bias=None, fp32=False, segments=8)
    with torch.no_grad():
        expected = gemm(-x)
        assert_same_bits(make_fx(lambda x: gemm(x))(x)(-x), expected)
    assert gemm(x.requires_grad_()).grad_fn is not None


def test_a_plan_does_not_outlast_the_tile_setting(weight, device, monkeypatch):
    x = gaussian(2, COLUMNS, device=device)
    ops.plain_linear(x, weight)
    monkeypatch.setenv("KERNEL_ROUTES_TILE", "no tile")
    with pytest.raises(ConfigError, match="KERNEL_ROUTES_TILE"):
        ops.plain_linear(x, weight)


def test_an_unpacked_weight_whose_storage_moved_is_read_where_it_now_is(weight, device):
    packed, x = pack(weight, keep_original=True), gaussian(2, COLUMNS, device=device)
    packed_linear(x, packed)
    old = weight.untyped_storage()
    packed.original.set_(weight.tril())
    old.fill_(255)
    assert not repack(packed, packed.original)
    assert relative_error(packed_linear(x, packed), exact_linear(x, packed.original)) < 2**-8


@pytest.mark.parametrize("tokens", [3, pytest.param(40, marks=pytest.mark.full)])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_plan_keeps_no_operand_alive(call, tokens, weight, device, monkeypatch):
    monkeypatch.setattr(library, "_plans", {})
    x, weight = gaussian(1, tokens, COLUMNS, device=device), weight.clone()
    storages = [weakref.ref(t.untyped_storage()) for t in (x, weight, call(x, weight))]
    del x, weight
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3


def test_a_trace_still_holds_the_gemm(device):
    packed = pack(gaussian(ROWS, COLUMNS, device=device))
    first, second = (gaussian(2, COLUMNS, seed=seed, device=device) for seed in (1, 2))
    expected = packed_linear(second, packed)
    assert_same_bits(make_fx(lambda x: packed_linear(x, packed))(first)(second), expected)


@pytest.mark.parametrize("segments", [None, 8])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 12288), (72, 4096), (70000, 4096)], ids=str)
def test_no_batch_takes_a_kernel_that_was_not_preloaded(shape, segments, monkeypatch):
    loaded = set()
    gpus.emulate(monkeypatch)
    gpus.pretend(monkeypatch, tiles.TABLE[tiles.HOPPER].example)
    monkeypatch.setattr(launch, "load_kernel", lambda spec, _: loaded.add(spec))
    data = torch.empty(ops.PackedWeight.least_nbytes(*shape), dtype=torch.uint8, device="meta")
    runtime.preload(ops.PackedWeight(data, shape), segments)
    preloaded = set(loaded)
    monkeypatch.setattr(heuristics, "BATCHES", [*range(1, 300), *range(300, 20_000, 113)])
    runtime.preload(ops.PackedWeight(data, shape), segments)
    assert loaded == preloaded
