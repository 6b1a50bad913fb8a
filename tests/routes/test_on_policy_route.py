"""What on-policy turns on, and what it refuses, with no engine."""

import json
import os
from types import SimpleNamespace

import pytest

from kernel_routes import envs
from kernel_routes.cli import main
from kernel_routes.errors import ConfigError, RouteError
from kernel_routes.selection import Target, select

NEEDED = {"on-policy", "norm-activation", "deterministic-experts", "deterministic-linear"}


def active(routes, arch="sm_90"):
    return {route.name for route in select(Target("vllm", arch), {"KERNEL_ROUTES": routes}).active}


def test_it_turns_on_what_it_needs_and_packing_unless_that_is_excluded():
    assert active("on-policy") == NEEDED | {"packed-linear", "packed-experts", "packed-kv"}
    assert active("on-policy,auto,-packed-linear,-packed-experts") >= NEEDED
    assert active("on-policy,-packed-linear,-packed-kv") == NEEDED | {"packed-experts"}
    assert active("deterministic-experts") == {"deterministic-experts", "deterministic-linear"}
    with pytest.raises(ConfigError, match="on-policy turns norm-activation on"):
        active("on-policy,-norm-activation")
    assert active("on-policy", "sm_80") == active("on-policy")
    with pytest.raises(RouteError, match=r"on-policy.*sm_80 or later"):
        active("on-policy", "sm_75")


@pytest.mark.parametrize(("before", "after"), [("", "1"), ("0", "0")])
def test_vllms_invariant_mode_is_only_a_default(before, after, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", before)
    envs.default_to_vllm_invariant_mode()
    assert os.environ["VLLM_BATCH_INVARIANT"] == after


@pytest.mark.parametrize(
    ("engine", "changes", "reason"),
    [
        ("vllm", {}, None),
        ("vllm", {"head_dim": 64}, None),
        ("vllm", {"head_dim": 96}, "its head size is 96"),
        ("vllm", {"attention_bias": True}, "attention_bias, and vllm drops such a bias"),
        ("sglang", {"attention_bias": True}, None),
        ("vllm", {"tie_word_embeddings": True}, None),
        ("sglang", {"tie_word_embeddings": True}, "the head is untied in the engine"),
        ("vllm", {"hidden_act": "gelu"}, "its activation is gelu"),
        ("vllm", {"sliding_window": 4096}, None),
        ("vllm", {"sliding_window": 4096, "use_sliding_window": True}, "a sliding window"),
        ("vllm", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "its RoPE type is dynamic"),
        ("vllm", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, None),
        ("vllm", {"partial_rotary_factor": 0.5}, "does not turn the whole head"),
        ("vllm", {"logit_scale": 2}, "sets logit_scale"),
    ],
)
def test_explain_foresees_a_refusal(engine, changes, reason, tmp_path, monkeypatch, capsys):
    checkpoints = pytest.importorskip("engine_harness.checkpoints")
    size = checkpoints.QWEN3_30B_A3B | changes | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(size))
    monkeypatch.setenv("KERNEL_ROUTES", "on-policy")
    status = main(["explain", str(tmp_path), "--gpu", "h100", "--engine", engine])
    printed = capsys.readouterr()
    assert status == (2 if reason else 0)
    assert reason in printed.err if reason else "deterministic-experts serves 48" in printed.out


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 1}}, "gemma3"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 1}}, "llava"),
        (
            {"model_type": "mistral", "num_hidden_layers": 1, "head_dim": 128}
            | {"layer_types": ["full_attention"]},
            "ministral",
        ),
    ],
)
def test_explain_refuses_a_type_that_only_resembles_a_matched_one(
    config, kind, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    monkeypatch.setenv("KERNEL_ROUTES", "on-policy")
    assert main(["explain", str(tmp_path), "--gpu", "h100"]) == 2
    assert f"its type is {kind}, and the matched ones are gemma3_text, " in capsys.readouterr().err


def test_a_layer_that_no_call_has_reached_stops_the_first_log_probability(monkeypatch):
    torch = pytest.importorskip("torch")
    from kernel_routes.engines.report import NOT_CALLED, RouteReport
    from kernel_routes.layers.attention.paged import PagedAttention
    from kernel_routes.routes.on_policy import engine_model, pushed
    from kernel_routes.routes.on_policy.model import OnPolicy

    monkeypatch.setattr(engine_model, "unsupported_reason", lambda *_: None)  # No engine built it.
    monkeypatch.setattr(pushed, "filter_loads", lambda *_, **__: None)

    attention = PagedAttention(torch.device("cpu"), 1, 8, is_packed=False)

    def start(report):
        rope = {"rope_type": "default", "rope_theta": 1e4}
        config = SimpleNamespace(rope_parameters=rope, head_dim=16, num_hidden_layers=0)
        config.model_type = "llama"
        reports = {"norm-activation": lambda: report}
        model = torch.nn.Linear(1, 1, dtype=torch.bfloat16)
        loaded = SimpleNamespace(model=model, device=torch.device("cpu"), reports=reports)
        loaded.owners = {}
        loaded.attention = attention
        return OnPolicy(loaded, config, 8, SimpleNamespace(size=1), None, None)

    with pytest.raises(RouteError, match="leaves q_norm to the engine: it is fused"):
        start(RouteReport({}, {"q_norm": "it is fused"}, 0))
    with pytest.raises(RouteError, match="ran k_norm by a path of its own, past norm-activation"):
        start(RouteReport({"q_norm": 1, "k_norm": 0}, {}, 0)).log_softmax(torch.zeros(1, 4))

    # Once a step has run, norm-activation lists such a layer as declined.
    passed_by = {}
    route = start(RouteReport({"q_norm": 1}, passed_by, 0))
    passed_by["k_norm"] = NOT_CALLED
    with pytest.raises(RouteError, match="ran k_norm by a path of its own"):
        route.log_softmax(torch.zeros(1, 4))

    # A memory profile reaches no attention, so the check waits for a step that does.
    attention.was_profiled = True
    attention.layers["attn"] = SimpleNamespace(calls=0)
    route = start(RouteReport({"k_norm": 0}, {}, 0))
    route.log_softmax(torch.zeros(1, 4))
    attention.layers["attn"].calls = 1
    with pytest.raises(RouteError, match="ran k_norm by a path of its own"):
        route.log_softmax(torch.zeros(1, 4))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": False, "mlp_bias": False}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True, "mlp_bias": True, "num_experts": 4}),
        ("qwen3_moe", {"attention_bias": True}),
        ("qwen3_moe", {"mlp_only_layers": [3], "decoder_sparse_step": 2, "num_hidden_layers": 5}),
    ],
)
def test_the_expected_weights_are_those_that_transformers_builds(family, changes):
    pytest.importorskip("transformers")
    from kernel_routes.models.common.structure import state_dict_shapes
    from support.trainers import tiny_model

    model = tiny_model(family, **changes)
    built = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert state_dict_shapes(model.config) == built


def test_a_tied_weight_is_taken_under_either_name_but_not_with_two_values():
    pytest.importorskip("transformers")
    from kernel_routes.engines import updates
    from kernel_routes.routes.on_policy.pushed import CheckpointFilter
    from support.trainers import tiny_model

    model = tiny_model("qwen2")
    accepted, table = CheckpointFilter(model.config), model.lm_head.weight.detach()
    for names in (["lm_head.weight"], ["embed_tokens.weight", "lm_head.weight"]):
        tensors = dict.fromkeys([*names, "model.rotary_emb.inv_freq"], table)
        assert list(dict(accepted(tensors.items()))) == ["model.embed_tokens.weight"]
    assert updates.take_rejection() is None
    list(accepted([("model.embed_tokens.weight", table), ("lm_head.weight", -table)]))
    assert "lm_head.weight (the head is tied" in updates.take_rejection()
