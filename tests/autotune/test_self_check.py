"""The self-check passes what is right, catches what is wrong, and tries what will serve."""

import logging
import math
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from engine_harness import faults
from kernel_routes import envs, tiles
from kernel_routes.autotune import scratch, self_check
from kernel_routes.autotune.autotuner import Autotuner
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.cuda import dry_run
from kernel_routes.errors import RouteError
from kernel_routes.formats.fp13 import Fp13Weight
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels.gemm import runtime
from kernel_routes.kernels.moe import runtime as moe_runtime
from kernel_routes.kernels.moe.expert_operands import Activation, Experts
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.layers.linear import self_tests as linear
from kernel_routes.layers.moe import self_tests as experts
from kernel_routes.layers.moe.layer import ExpertLayer
from kernel_routes.ops import pack, packing
from kernel_routes.routes.aux_gemv import self_tests as aux
from kernel_routes.routes.deterministic_experts import self_tests as router
from kernel_routes.routes.exact_topk import self_tests as topk
from kernel_routes.routes.gated_residual import self_tests as gated
from kernel_routes.routes.norm_activation import self_tests as glue
from kernel_routes.routes.on_policy import self_tests as on_policy
from kernel_routes.routes.packed_kv import self_tests as kv
from kernel_routes.weights import activity, freed_tensor, round_trip, values
from support import gpus
from support.packed_route import attach, blank_layer, layer_of, new_weight
from support.tensors import assert_same_bits, gaussian

BF16 = torch.bfloat16
FP16 = torch.float16


def of_experts(shape, top_k, activation=None, **options):
    module = SimpleNamespace(w2_weight=torch.empty(shape, dtype=BF16, device="meta"))
    layer = ExpertLayer("moe", module, None, top_k, activation or Activation())
    return experts.of(layer, **options)


SELF_TESTS = {
    "packed": SelfTest(linear.gemms, ((72, 576), BF16, PackedWeight, False, None, False)),
    "shard": SelfTest(linear.gemms, ((72, 512), FP16, None, False, 4, True)),
    "lookup": SelfTest(linear.lookups, (200, BF16)),
    "reduction": SelfTest(linear.reductions, (4, BF16)),
    "experts": of_experts((4, 80, 48), 2, is_packed=True),
    "tree": of_experts(
        (4, 80, 48), 2, Activation("silu", 1.7, 1, 0.2), is_packed=False, segments=8
    ),
    "router": SelfTest(router.routings, (24, 4, False)),
    "aux": SelfTest(aux.launch, (((64, 256), (16, 256)), (True, False), FP16, Fp13Weight, 8)),
    "gated": SelfTest(gated.site, (((48, 512), (512, 40)), BF16, 4, True, (8,))),
    "kv": SelfTest(kv.cache_and_attention, (AttentionShape(6, 2, 64, 16, 100, 3),)),
    "rope": SelfTest(kv.rope_and_write, (AttentionShape(3, 1, 64, 16), True, torch.float32)),
    "topk": SelfTest(topk.selections, (512,)),
    "norm": SelfTest(glue.norm, (200, BF16, True)),
    "activation": SelfTest(glue.activation, (FP16, True)),
    "on-policy": SelfTest(on_policy.kernels, (64, BF16)),
}


def check(self_test, device="cpu"):
    autotuner = Autotuner("vllm", torch.device(device), logging.getLogger("test"))
    autotuner.run_self_tests("route", (), lambda: [self_test, self_test])
    autotuner.free_scratch(is_only_engine=False)
    return autotuner


def with_tighter_bounds(monkeypatch):
    monkeypatch.setattr(self_check, "_MOST_ERROR", self_check._MOST_ERROR / 4)
    monkeypatch.setattr(self_check, "_MOST_ERROR_OF_A_VALUE", self_check._MOST_ERROR_OF_A_VALUE / 4)


@pytest.mark.parametrize("name", SELF_TESTS)
def test_rounding_stays_far_from_the_bounds_and_the_seed_is_untouched(name, device, monkeypatch):
    with_tighter_bounds(monkeypatch)
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    assert check(SELF_TESTS[name], device).passed == {SELF_TESTS[name]: "route"}
    assert torch.equal(state(), before)


@pytest.mark.full
@pytest.mark.parametrize("name", SELF_TESTS)
def test_the_kernels_of_an_ampere_pass_in_the_emulator(name, monkeypatch):
    gpus.emulate(monkeypatch)
    with_tighter_bounds(monkeypatch)
    check(SELF_TESTS[name])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: out.mul_(1.05), "5.0% off"),
        (lambda out: out[3, 7].add_(2), "1 of its values"),
        (lambda out: out[0, 0].fill_(math.nan), "nan% off"),
    ],
)
def test_a_wrong_result_is_caught(spoil, words):
    ours = gaussian(64, 4096).float()
    spoil(ours)
    with pytest.raises(RouteError, match=words):
        self_check.require_close("it", ours, gaussian(64, 4096))


def test_a_layer_with_one_output_may_round_to_the_other_side_of_zero():
    stock = gaussian(300, 1).float()
    stock[5] = -0.001
    self_check.require_close("it", stock + 0.002, stock)


def test_other_indices_are_caught():
    with pytest.raises(RouteError, match="other indices"):
        self_check.require_close("it", torch.tensor([1000]), torch.tensor([1001]))


@pytest.mark.parametrize(
    ("name", "module", "fault"),
    [
        ("packed", runtime, faults.wrong_linear),
        ("packed", runtime, lambda *_: lambda *_: None),
        ("experts", moe_runtime, faults.wrong_experts),
    ],
    ids=["wrong", "idle", "experts"],
)
def test_a_kernel_made_wrong_is_caught(name, module, fault, device, monkeypatch):
    prepare = module.prepare
    monkeypatch.setattr(module, "prepare", lambda *args: fault(prepare, *args))
    with pytest.raises(RouteError, match="The self-check failed"):
        check(SELF_TESTS[name], device)


def test_any_error_of_a_kernel_is_a_failure():
    with pytest.raises(RouteError, match="self-check ended in ZeroDivisionError"):
        check(SelfTest(lambda device: 1 / 0, ()))


@pytest.fixture
def kernels_of(monkeypatch):
    """What some work on meta tensors would launch on a GPU that is only described."""

    def stored(kind, weight, keep_original):
        data = weight.new_empty(kind.least_nbytes(*weight.shape), dtype=torch.uint8)
        return kind(data, tuple(weight.shape), weight if keep_original else None)

    def empty(device, dtype, *shape, scale=1):
        return torch.empty(shape, dtype=dtype, device="meta")

    monkeypatch.setattr("kernel_routes.cuda.launch.Kernel.launch", lambda *_: None)
    monkeypatch.setattr("kernel_routes.cuda.tensor_map._encoder", lambda *_: lambda _: bytes(128))
    monkeypatch.setattr(experts.stock_experts, "by_torch", lambda *_: None)
    monkeypatch.setattr(scratch, "values", empty)
    monkeypatch.setattr(self_check, "stored", stored)
    monkeypatch.setattr(self_check, "require_close", lambda *_: None)

    def list_kernels(arch, work):
        with dry_run.on(tiles.TABLE[arch].example) as kernels:
            work()
        return {spec for spec in kernels if spec.name != "unpack"}  # `stored` tries that one.

    return list_kernels


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize(
    ("shape", "keeps", "segments"),
    [((151936, 4096), False, None), ((24576, 4096), False, 8), ((4096, 12288), True, 8)],
)
def test_it_tries_exactly_the_kernels_that_a_layer_takes(kernels_of, arch, shape, keeps, segments):
    meta = torch.device("meta")
    held = self_check.stored(PackedWeight, scratch.weight(meta, BF16, *shape), keeps)
    arguments = meta, shape, BF16, PackedWeight, keeps, segments, False
    served = kernels_of(arch, lambda: runtime.preload(held, segments))
    assert kernels_of(arch, lambda: linear.gemms(*arguments)) == served != set()


@pytest.mark.parametrize("arch", [89, 90])
def test_it_tries_exactly_the_kernels_that_experts_take(kernels_of, arch):
    meta = torch.device("meta")
    self_test = of_experts((128, 2048, 768), 8, is_packed=True)
    weights = (scratch.weight(meta, BF16, 128, *shape) for shape in ((1536, 2048), (2048, 768)))
    held = (self_check.stored(PackedWeight, weight, False) for weight in weights)
    ids = torch.empty((1, 8), dtype=torch.int32, device=meta)
    call = Experts(scratch.values(meta, BF16, 1, 2048), *held, ids.float(), ids)
    served = kernels_of(arch, lambda: moe_runtime.preload(call))
    assert kernels_of(arch, lambda: self_test.run(meta, *self_test.arguments)) == served != set()


@pytest.mark.parametrize("path", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_wrong_bit_anywhere_does_not_come_back(path, monkeypatch):
    device = "cuda" if path == "cuda" else "cpu"
    shapes = [(53, 200), (3, 32, 200), (3, 40, 200)]
    weights = [gaussian(*shape, scale=0.02, device=device) for shape in shapes]
    held = [*map(pack, weights)]
    if path == "emulated":
        gpus.emulate(monkeypatch)
    monkeypatch.setattr(round_trip, "_BAND_WEIGHTS", 48 * 200)
    for weight, packed in zip(weights, held, strict=True):
        assert round_trip.comes_back(packed, weight)
        assert round_trip.comes_back(packed, weight.flatten(0, -2)[:-7].float().cpu())
        for place in (0, weight.numel() // 2, -1):
            other = weight.clone()
            other.view(-1).view(torch.int16)[place] ^= 1
            assert not round_trip.comes_back(packed, other)


@pytest.fixture
def mispacked(monkeypatch):
    """Every packing gets one bit wrong. This is the list of the weights that were caught."""
    encode = packing.encode

    def wrongly(stored, *args):
        encode(stored, *args)
        stored.sections()[0][0, 0, 0, 0] ^= 1

    monkeypatch.setenv(envs.SELF_CHECK.name, "on")
    monkeypatch.setattr(packing, "encode", wrongly)
    monkeypatch.setattr(activity.NOW, "mispacked", [])
    return activity.NOW.mispacked


@pytest.mark.parametrize("is_head", [False, True])
def test_a_weight_that_is_mispacked_as_it_loads_keeps_its_values(is_head, mispacked, monkeypatch):
    monkeypatch.setattr(values, "_LARGE_BYTES", 0 if is_head else math.inf)
    layer = blank_layer()
    expected = new_weight()
    expected[62:] = 0
    layer.weight.data[:62].copy_(expected[:62])
    if not is_head:
        freed_tensor.values_of(layer.weight).suspend()
    assert mispacked == ["weight"]
    assert_same_bits(layer.weight.clone(), expected)


def test_a_weight_that_is_mispacked_after_loading_is_not_freed(mispacked):
    layer = layer_of(new_weight())
    assert attach(layer).report().declined == {"layers.0.proj": round_trip.FAILURE}
    assert (mispacked, freed_tensor.values_of(layer.weight)) == (["layers.0.proj.weight"], None)
    assert_same_bits(layer.weight, new_weight())


@pytest.mark.parametrize("setting", ["auto", "off"])
def test_on_the_cpu_weights_are_compared_only_on_request(setting, mispacked, monkeypatch):
    monkeypatch.setenv(envs.SELF_CHECK.name, setting)
    layer = layer_of(new_weight())
    assert attach(layer).report().declined == {}
