"""packed-experts on plain torch layers, and how it reads each engine's settings."""

import contextlib
import logging
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.kernels.moe.expert_operands import Activation
from kernel_routes.layers.moe import sglang, vllm
from kernel_routes.layers.moe.layer import PARAMETERS, ExpertLayer, find
from kernel_routes.ops import fused_experts
from kernel_routes.routes.packed_experts import model
from kernel_routes.weights import activity, freed_tensor, loading
from support.experts import batch_for, weights_for
from support.tensors import assert_same_bits, gaussian

WEIGHTS = weights_for(4, 128, 64)
X, *ROUTING = batch_for(3, 128, 4, 2)


def create(_, module, weights):
    for name, weight in zip(PARAMETERS, weights, strict=True):
        blank = torch.zeros(weight.shape, dtype=weight.dtype)
        module.register_parameter(name, torch.nn.Parameter(blank, False))


def load(module, weights):
    for name, weight in zip(PARAMETERS, weights, strict=True):
        for expert, matrix in enumerate(weight):
            getattr(module, name).data[expert].copy_(matrix)


def described(module, **settings):
    log = logging.getLogger("test")
    return LoadedModel(module, False, False, 0, 0, contextlib.nullcontext, log, **settings)


def loaded_module(weights=WEIGHTS):
    module = torch.nn.Module()
    create(None, module, weights)
    load(module, weights)
    return module


def test_weights_are_packed_as_they_load_and_follow_updates(monkeypatch):
    monkeypatch.setattr(model.session, "is_chosen", lambda route: True)
    module = torch.nn.Module()
    layers = [ExpertLayer("moe", module, None, 2)]
    loaded = described(module, can_sleep=True)
    with loading.building(torch.device("cpu")):
        model.create_weights(create, None, module, WEIGHTS)
    model.preallocate(loaded, layers)
    assert all(freed_tensor.values_of(weight).buffer for weight in module.parameters())
    load(module, WEIGHTS)
    route = model.PackedExperts(loaded, layers)
    assert route.report().extra_bytes < -0.15 * sum(weight.nbytes for weight in WEIGHTS)
    for weights in (WEIGHTS, [weight.tril() for weight in WEIGHTS]):
        load(module, weights)
        assert_same_bits(find(module)(X, *ROUTING), fused_experts(X, *weights, *ROUTING))
    assert (route.report().calls, route.report().kept) == ({"moe": 2}, {})


def test_the_layers_settings_reach_the_op_also_when_compiled():
    module = loaded_module()
    shifted = Activation("silu", 1.7, 1.0, 0.5)
    module.bias = gaussian(4, 128)
    module.places = torch.tensor([3, -1, 0, 1])
    tensors = {"w2_bias": "bias", "expert_map": "places"}
    layer = ExpertLayer("moe", module, None, 2, shifted, 2.5, tensors)
    route = model.PackedExperts(described(module), [layer])
    options = {"w2_bias": module.bias, "alpha": 1.7, "beta": 1, "limit": 0.5, "scale": 2.5}
    expected = fused_experts(X, *WEIGHTS, *ROUTING, module.places, **options)
    compiled = torch.compile(lambda *a: find(module)(*a), backend="eager", fullgraph=True)
    for call in (find(module), compiled, compiled):
        assert_same_bits(call(X, *ROUTING), expected)
    assert route.report().calls == {"moe": 3}


def test_a_weight_that_the_model_reads_itself_is_given_back_and_still_served():
    module = loaded_module()
    route = model.PackedExperts(described(module), [ExpertLayer("moe", module, None, 2)])
    with activity.serving():
        assert_same_bits(module.w2_weight.clone(), WEIGHTS[1])
        assert_same_bits(find(module)(X, *ROUTING), fused_experts(X, *WEIGHTS, *ROUTING))
    assert route.report().unpacked == {"moe": "the model reads its weight itself"}


@pytest.mark.parametrize(
    ("weights", "settings", "reason"),
    [
        ([weight.half() for weight in WEIGHTS], {}, "float16, not bfloat16"),
        (weights_for(4, 128, 24), {}, "multiples of 16"),
        (WEIGHTS, {"storage_owner": "the weight cache"}, "the weight cache holds"),
        (WEIGHTS, {"storage_user": "elastic scaling"}, "elastic scaling needs"),
        (WEIGHTS, {"can_sleep": True}, "sleep mode's pool"),
    ],
)
def test_a_declined_layer_keeps_its_weights(weights, settings, reason):
    module = loaded_module(weights)
    layers = [ExpertLayer("moe", module, None, 2)]
    assert (
        reason
        in model.PackedExperts(described(module, **settings), layers).report().declined["moe"]
    )
    assert find(module) is None
    assert not any(map(freed_tensor.values_of, module.parameters()))


@pytest.mark.parametrize(("arch", "is_served"), [("sm_75", 0), ("sm_80", 1), ("sm_100", 1)])
def test_gpus_from_ampere_on_are_served(arch, is_served, monkeypatch):
    monkeypatch.setattr(model, "arch_name", lambda _: arch)
    assert (
        model.kernel_unsupported_reason(None, torch.bfloat16, 129, 2048, 768) is None
    ) == is_served


def test_auto_serves_the_experts_of_qwen3_5_35b_on_hopper(monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "auto")
    assert model.unsupported_reason_on("sm_90", torch.bfloat16, 256, 2048, 512) is None


def vllm_config(activation="silu", **changes):
    parallel = {"dp_size": 1, "pcp_size": 1, "sp_size": 1, "enable_eplb": False}
    config = dict.fromkeys(("swiglu_limit", "swiglu_alpha", "swiglu_beta"))
    config |= {"is_lora_enabled": False, "moe_backend": "auto", "is_act_and_mul": True}
    return SimpleNamespace(
        activation=SimpleNamespace(value=activation),
        moe_parallel_config=SimpleNamespace(**parallel | changes),
        **config | changes,
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"is_lora_enabled": True}, "LoRA"),
        ({"enable_eplb": True}, "EPLB"),
        *(({size: 2}, "between ranks") for size in ("dp_size", "pcp_size", "sp_size")),
        ({"moe_backend": "flashinfer_cutlass"}, "--moe-backend is flashinfer_cutlass"),
        ({"activation": "relu2_no_mul", "is_act_and_mul": False}, "not gated"),
        ({"activation": "swigluoai"}, "swigluoai"),  # Its gate and up rows alternate.
    ],
)
def test_what_vllm_is_left(changes, reason):
    assert vllm.config_unsupported_reason(vllm_config(moe_backend="triton")) is None
    assert reason in vllm.config_unsupported_reason(vllm_config(**changes))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("silu", Activation(limit=9)),
        ("gelu_tanh", Activation("gelu_tanh")),
        ("swigluoai_uninterleave", Activation("silu", 2, 1, 9)),
        ("swiglustep", Activation("silu_then_clamp", limit=9)),
        ("situ", None),
    ],
)
def test_vllms_activations(name, expected):
    config = vllm_config(name, swiglu_limit=9, swiglu_alpha=2, swiglu_beta=1)
    assert vllm.activation_of(config) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Activation()),
        ({"swiglu_limit": 10}, Activation(limit=10)),
        ({"gemm1_clamp_limit": 7}, Activation("silu_then_clamp", limit=7)),
        ({"gemm1_clamp_limit": 7, "gemm1_alpha": 2}, None),
        (
            {"gemm1_clamp_limit": 7, "gemm1_alpha": 2, "gate_up_interleaved": False},
            Activation("silu", 2, 1, 7),
        ),
        ({"activation": "gelu"}, Activation("gelu")),
        ({"activation": "silu_rounded"}, None),
    ],
)
def test_sglangs_activations(changes, expected):
    config = dict.fromkeys(("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit"))
    config |= {"activation": "silu", "gate_up_interleaved": True}
    assert sglang.activation_of(SimpleNamespace(**config | changes)) == expected
