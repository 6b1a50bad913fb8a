"""Models whose layers are subclasses of the engine's, or are run by a fused path."""

import pytest
import torch

from engine_harness import agreement, checkpoints, moe_checkpoints
from engine_harness.launch import EngineStoppedError, other_release
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.full
ONLY_VLLM = pytest.mark.parametrize("engine", ["vllm"], indirect=True)
ONLY_SGLANG = pytest.mark.parametrize("engine", ["sglang"], indirect=True)
PROMPTS = [[5, 17, 230, 9, 41], list(range(1, 20))]
HOPPER = {"HARNESS_HOPPER_EXPERTS": "1"}


@pytest.fixture
def serve(start, gpu):
    if gpu:
        pytest.skip("these stand in on the CPU for what a GPU would choose")

    def start_server(model, routes, variables=(), **options):
        return start(model, routes, variables, skip_tokenizer_init=True, **options)

    return start_server


def write(folder, family, **changes):
    size = {name: value for name, value in checkpoints.TINY.items() if isinstance(value, int)}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **size | {"num_hidden_layers": 2} | changes)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def run(server):
    return [server.call("log_probabilities", [prompt], 3)[0] for prompt in PROMPTS]


def assert_right(server, model):
    found = run(server)
    assert agreement.compare(found, moe_checkpoints.score(model, PROMPTS, found)).mean < 2**-6


def report_of(server, route):
    return server.call("reports")[0]["routes"][route]


def assert_runs_flashinfer(server):
    """The stand-in for Hopper's default backend loads, and fails once it is called."""
    with pytest.raises(EngineStoppedError, match="named 'flashinfer'"):
        run(server)


@ONLY_VLLM
def test_experts_that_transformers_code_calls_are_served_without_padding(serve, tmp_path):
    """Hopper's default backend would pad this width to 160."""
    first, other = (
        moe_checkpoints.write(tmp_path / str(seed), "olmoe", seed, intermediate_size=144)
        for seed in (0, 1)
    )
    with serve(first, "packed-experts", HOPPER) as server:
        assert_right(server, first)
        server.call("update_from_disk", other)
        assert_right(server, other)
        report = report_of(server, "packed-experts")
    assert (len(report["calls"]), report["declined"], report["unpacked"]) == (2, {}, {})
    assert min(report["calls"].values()) > 0
    assert report["extra_bytes"] < -0.15 * 2 * 8 * 3 * 144 * 256 * 2


@ONLY_VLLM
def test_experts_that_are_declined_once_built_keep_the_engines_backend(serve, tmp_path):
    model = moe_checkpoints.write(tmp_path, "qwen3_moe", 0)
    transfer = {"backend": "sparse_nccl"}
    with serve(model, "packed-experts", HOPPER, weight_transfer_config=transfer) as server:
        declined = report_of(server, "packed-experts")["declined"]
        assert ["needs its weights' storage" in why for why in declined.values()] == [True] * 2
        assert_runs_flashinfer(server)


@ONLY_VLLM
def test_experts_that_are_declined_once_loaded_get_the_engines_backend_back(serve, tmp_path):
    aliased = {"HARNESS_ALIASED_EXPERTS": "1"}
    model = moe_checkpoints.write(tmp_path / "plain", "qwen3_moe", 0)
    with serve(model, "packed-experts", aliased) as server:
        declined = report_of(server, "packed-experts")["declined"]
        assert ["shares its storage" in why for why in declined.values()] == [True] * 2
        assert_right(server, model)
    padded = moe_checkpoints.write(tmp_path / "padded", "qwen3_moe", 0, moe_intermediate_size=144)
    with serve(padded, "off", aliased | HOPPER) as server:
        stock = server.call("checksums")
    with serve(padded, "packed-experts", aliased | HOPPER) as server:
        assert server.call("checksums") == stock
        assert_runs_flashinfer(server)


@ONLY_VLLM
def test_the_residual_norms_of_qwen3_5_run_in_the_classes_of_a_gpu(serve, tmp_path):
    model = write(tmp_path, "qwen3_5_text", head_dim=256, layer_types=["full_attention"] * 2)
    variables = {"HARNESS_GPU_QWEN3_5": "1"}
    with serve(model, "packed-linear,norm-activation", variables) as server:
        at_start = report_of(server, "norm-activation")
        assert_right(server, model)
        report = report_of(server, "norm-activation")
    assert len(report["calls"]) == 5 + 2
    assert {report["calls"][name] - count for name, count in at_start["calls"].items()} == {6}
    assert ["fuses it with RoPE" in why for why in report["declined"].values()] == [True] * 4
    assert report["notes"] == ["2 of 2 activations have run fused with their packed GEMM"]


@ONLY_VLLM
def test_a_head_that_is_tied_to_a_scaled_embedding_is_freed_in_a_compiled_model(serve, tmp_path):
    model = write(tmp_path / "model", "gemma")
    variables = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "HARNESS_GPU_COMPILE_MODE": "1"}
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    with serve(model, "packed-linear", variables, **options) as server:
        assert_right(server, model)
        report = report_of(server, "packed-linear")
    assert (len(report["calls"]), report["kept"], report["unpacked"]) == (9, {}, {})


@ONLY_SGLANG
def test_a_gated_delta_nets_fused_inputs_are_declined_and_its_convolution_is_not_listed(
    layers, engine
):
    if other_release(engine):
        pytest.skip("the older release does not fuse these inputs")
    declined = layers.call("packed_gdn_report")["declined"]
    declined.pop("gdn.out_proj", None)  # It is too narrow for a GPU.
    reason = "decode reads its weight without calling the layer"
    assert declined == {"gdn.in_proj_qkvz": reason, "gdn.in_proj_ba": reason}


@ONLY_SGLANG
def test_layers_that_sequence_parallelism_multiplies_itself_are_declined(serve, tmp_path):
    model = write(tmp_path, "qwen3")
    with serve(model, "packed-linear", tp_size=2, enable_layernorm_sp=True) as server:
        report = report_of(server, "packed-linear")
    assert (list(report["calls"]), report["unpacked"]) == (["lm_head"], {})
    assert ["sequence parallelism" in why for why in report["declined"].values()] == [True] * 8
