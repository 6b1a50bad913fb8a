"""The self-check passes what is right, catches what is wrong, and tries what will serve."""

import logging
import math
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from engine_harness import faults  # noqa: E402
from kernel_routes import envs, tiles  # noqa: E402
from kernel_routes.calibration import scratch, self_check  # noqa: E402
from kernel_routes.calibration.self_check import Trial  # noqa: E402
from kernel_routes.cuda import rehearsal  # noqa: E402
from kernel_routes.engines.vetting import Vetting  # noqa: E402
from kernel_routes.errors import RouteError  # noqa: E402
from kernel_routes.formats.fp13 import Fp13Weight  # noqa: E402
from kernel_routes.formats.packed import PackedWeight  # noqa: E402
from kernel_routes.kernels import dispatch, expert_dispatch  # noqa: E402
from kernel_routes.kernels.expert_operands import Activation, Experts  # noqa: E402
from kernel_routes.ops import pack, packing  # noqa: E402
from kernel_routes.routes.aux_gemv import trials as aux  # noqa: E402
from kernel_routes.routes.deterministic_experts import trials as router  # noqa: E402
from kernel_routes.routes.exact_topk import trials as topk  # noqa: E402
from kernel_routes.routes.gated_residual import trials as gated  # noqa: E402
from kernel_routes.routes.linear import trials as linear  # noqa: E402
from kernel_routes.routes.norm_activation import trials as glue  # noqa: E402
from kernel_routes.routes.on_policy import trials as on_policy  # noqa: E402
from kernel_routes.routes.packed_experts import trials as experts  # noqa: E402
from kernel_routes.routes.packed_experts.layer import ExpertLayer  # noqa: E402
from kernel_routes.weights import activity, released, round_trip, values  # noqa: E402
from support import gpus  # noqa: E402
from support.packed_route import adopt, blank_layer, layer_of, new_weight  # noqa: E402
from support.tensors import assert_same_bits, gaussian  # noqa: E402

BF16, FP16 = torch.bfloat16, torch.float16


def of_experts(shape, top_k, activation=None, **options):
    module = SimpleNamespace(w2_weight=torch.empty(shape, dtype=BF16, device="meta"))
    layer = ExpertLayer("moe", module, None, top_k, activation or Activation())
    return experts.of(layer, **options)


TRIALS = {
    "packed": Trial(linear.products, ((72, 576), BF16, PackedWeight, False, None, False)),
    "shard": Trial(linear.products, ((72, 512), FP16, None, False, 4, True)),
    "lookup": Trial(linear.lookups, (200, BF16)),
    "join": Trial(linear.joins, (4, BF16)),
    "experts": of_experts((4, 80, 48), 2, is_packed=True),
    "tree": of_experts(
        (4, 80, 48), 2, Activation("silu", 1.7, 1, 0.2), is_packed=False, segments=8
    ),
    "router": Trial(router.routings, (24, 4, False)),
    "aux": Trial(aux.launch, (((64, 256), (16, 256)), (True, False), FP16, Fp13Weight, 8)),
    "gated": Trial(gated.site, (((48, 512), (512, 40)), BF16, 4, True, (8,))),
    "topk": Trial(topk.selections, (512,)),
    "norm": Trial(glue.norm, (200, BF16, True)),
    "activation": Trial(glue.activation, (FP16, True)),
    "on-policy": Trial(on_policy.kernels, (64, BF16)),
}


def check(trial, device="cpu"):
    vetting = Vetting("vllm", torch.device(device), logging.getLogger("test"))
    vetting.check("route", (), lambda: [trial, trial])
    vetting.give_memory_back(is_alone=False)
    return vetting


def with_tighter_bounds(monkeypatch):
    monkeypatch.setattr(self_check, "_MOST_ERROR", self_check._MOST_ERROR / 4)
    monkeypatch.setattr(self_check, "_MOST_ERROR_OF_A_VALUE", self_check._MOST_ERROR_OF_A_VALUE / 4)


@pytest.mark.parametrize("name", TRIALS)
def test_rounding_stays_far_from_the_bounds_and_the_seed_is_untouched(name, device, monkeypatch):
    with_tighter_bounds(monkeypatch)
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    assert check(TRIALS[name], device).passed == {TRIALS[name]: "route"}
    assert torch.equal(state(), before)


@pytest.mark.full
@pytest.mark.parametrize("name", TRIALS)
def test_the_kernels_of_an_ampere_pass_in_the_emulator(name, monkeypatch):
    gpus.emulate(monkeypatch)
    with_tighter_bounds(monkeypatch)
    check(TRIALS[name])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: out.mul_(1.05), "5.0% off"),
        (lambda out: out[3, 7].add_(2), "1 of its values"),
        (lambda out: out[0, 0].fill_(math.nan), "nan% off"),
    ],
)
def test_a_wrong_result_is_caught(spoil, words):
    spoil(ours := gaussian(64, 4096).float())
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
        ("packed", dispatch, faults.wrong_linear),
        ("packed", dispatch, lambda *_: lambda *_: None),
        ("experts", expert_dispatch, faults.wrong_experts),
    ],
    ids=["wrong", "idle", "experts"],
)
def test_a_kernel_made_wrong_is_caught(name, module, fault, device, monkeypatch):
    prepare = module.prepare
    monkeypatch.setattr(module, "prepare", lambda *args: fault(prepare, *args))
    with pytest.raises(RouteError, match="The self-check failed"):
        check(TRIALS[name], device)


def test_any_error_of_a_kernel_is_a_failure():
    with pytest.raises(RouteError, match="self-check ended in ZeroDivisionError"):
        check(Trial(lambda device: 1 / 0, ()))


@pytest.fixture
def kernels_of(monkeypatch):
    """What some work on meta tensors would launch on a GPU that is only described."""

    def stored(kind, weight, keep_original):
        data = weight.new_empty(kind.least_nbytes(*weight.shape), dtype=torch.uint8)
        return kind(data, tuple(weight.shape), weight if keep_original else None)

    def empty(device, dtype, *shape, scale=1):
        return torch.empty(shape, dtype=dtype, device="meta")

    monkeypatch.setattr("kernel_routes.cuda.launch.Kernel.launch", lambda *_: None)
    monkeypatch.setattr("kernel_routes.cuda.tensor_map.encoder", lambda *_: lambda _: bytes(128))
    monkeypatch.setattr(experts.check, "by_torch", lambda *_: None)
    monkeypatch.setattr(scratch, "values", empty)
    monkeypatch.setattr(self_check, "stored", stored)
    monkeypatch.setattr(self_check, "require_close", lambda *_: None)

    def list_kernels(arch, work):
        with rehearsal.on(tiles.TABLE[arch].example) as kernels:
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
    served = kernels_of(arch, lambda: dispatch.preload(held, segments))
    assert kernels_of(arch, lambda: linear.products(*arguments)) == served != set()


@pytest.mark.parametrize("arch", [89, 90])
def test_it_tries_exactly_the_kernels_that_experts_take(kernels_of, arch):
    meta, trial = torch.device("meta"), of_experts((128, 2048, 768), 8, is_packed=True)
    weights = (scratch.weight(meta, BF16, 128, *shape) for shape in ((1536, 2048), (2048, 768)))
    held = (self_check.stored(PackedWeight, weight, False) for weight in weights)
    ids = torch.empty((1, 8), dtype=torch.int32, device=meta)
    call = Experts(scratch.values(meta, BF16, 1, 2048), *held, ids.float(), ids)
    served = kernels_of(arch, lambda: expert_dispatch.preload(call))
    assert kernels_of(arch, lambda: trial.run(meta, *trial.arguments)) == served != set()


@pytest.mark.parametrize("path", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_wrong_bit_anywhere_does_not_come_back(path, monkeypatch):
    device, shapes = "cuda" if path == "cuda" else "cpu", [(53, 200), (3, 32, 200), (3, 40, 200)]
    weights = [gaussian(*shape, scale=0.02, device=device) for shape in shapes]
    held = [*map(pack, weights)]
    if path == "emulated":
        gpus.emulate(monkeypatch)
    monkeypatch.setattr(round_trip, "_BAND_WEIGHTS", 48 * 200)
    for weight, packed in zip(weights, held, strict=True):
        assert round_trip.comes_back(packed, weight)
        assert round_trip.comes_back(packed, weight.flatten(0, -2)[:-7].float().cpu())
        for place in (0, weight.numel() // 2, -1):
            (other := weight.clone()).view(-1).view(torch.int16)[place] ^= 1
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
    layer, expected = blank_layer(), new_weight()
    expected[62:] = 0
    layer.weight.data[:62].copy_(expected[:62])
    if not is_head:
        released.values_of(layer.weight).suspend()
    assert mispacked == ["weight"]
    assert_same_bits(layer.weight.clone(), expected)


def test_a_weight_that_is_mispacked_after_loading_is_not_freed(mispacked):
    layer = layer_of(new_weight())
    assert adopt(layer).report().declined == {"layers.0.proj": round_trip.FAILURE}
    assert (mispacked, released.values_of(layer.weight)) == (["layers.0.proj.weight"], None)
    assert_same_bits(layer.weight, new_weight())


@pytest.mark.parametrize("setting", ["auto", "off"])
def test_on_the_cpu_weights_are_compared_only_on_request(setting, mispacked, monkeypatch):
    monkeypatch.setenv(envs.SELF_CHECK.name, setting)
    layer = layer_of(new_weight())
    assert adopt(layer).report().declined == {}
