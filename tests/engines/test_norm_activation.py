"""norm-activation in whole models. test_all_routes.py and test_vllm_only.py run it too."""

import pytest
import torch

from engine_harness import agreement
from support.estimates import assert_foreseen
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.full
ROUTE = "norm-activation"
FUSED = "2 of 2 activations have run fused with their packed GEMM"
PROMPT = [5, 17, 230, 9, 41]
ONLY_VLLM = pytest.mark.parametrize("engine", ["vllm"], indirect=True)
# Each family's norms and activations, in two layers. vLLM runs Llama through Transformers.
FAMILIES = {"llama": 7, "qwen3": 11, "gemma3_text": 15}


def write(folder, family, size, seed=0, layers=2):
    """With norms whose weights are far from neutral, and an eps that counts."""
    settings = {name: value for name, value in size.items() if isinstance(value, int)}
    settings |= {"num_hidden_layers": layers, "rms_norm_eps": 1e-4}
    if family == "gemma3_text":
        settings["layer_types"] = ["full_attention"] * layers
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    return folder


def assert_agrees_with_float64(server, folder):
    model, prompt = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64), [*PROMPT]
    for step in server.call("log_probabilities", [PROMPT], 3)[0]:
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        assert max(abs(value - expected[token]) for token, value in step.items()) < 2**-5
        prompt.append(next(iter(step)))


def calls_of(server):
    return [report["routes"][ROUTE]["calls"] for report in server.call("reports")]


def assert_serves(server, folder, layers, gpu):
    """Each layer once a step, on each rank. A graph's replay makes no calls."""
    before = calls_of(server)
    assert_agrees_with_float64(server, folder)
    for old, new in zip(before, calls_of(server), strict=True):
        assert len(new) == layers
        assert min(new.values()) > 0
        assert gpu or {new[name] - old[name] for name in new} == {3}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_is_served_and_follows_an_update(start, size, gpu, family, tmp_path):
    first, other = (write(tmp_path / str(seed), family, size, seed) for seed in (0, 1))
    with start(first, ROUTE, skip_tokenizer_init=True) as server:
        assert_serves(server, first, FAMILIES[family], gpu)
        (report,) = server.call("reports")
        server.call("update_from_disk", str(other))
        assert_agrees_with_float64(server, other)
    assert report["routes"][ROUTE]["declined"] == {}
    assert_foreseen(report, first)


@pytest.mark.parametrize("family", FAMILIES)
def test_beside_packed_weights_each_activation_is_joined_to_its_gemm(
    start, size, gpu, family, tmp_path
):
    """Gemma's tied head, which SGLang builds from torch's embedding, is packed too."""
    first, other = (write(tmp_path / str(seed), family, size, seed) for seed in (0, 1))
    with start(first, f"packed-linear,{ROUTE}", skip_tokenizer_init=True) as server:
        assert_serves(server, first, FAMILIES[family], gpu)
        (report,) = server.call("reports")
        server.call("update_from_disk", str(other))
        assert_agrees_with_float64(server, other)
    assert report["routes"][ROUTE]["notes"] == [FUSED]
    packed = report["routes"]["packed-linear"]
    assert (len(packed["calls"]), packed["kept"]) == (9, {})
    assert min(packed["calls"].values()) > 0


def test_two_ranks(start, engine, size, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    model = write(tmp_path, "qwen3", size)
    ranks = {"tensor_parallel_size" if engine == "vllm" else "tp_size": 2}
    with start(model, f"packed-linear,{ROUTE}", skip_tokenizer_init=True, **ranks) as server:
        assert_serves(server, model, FAMILIES["qwen3"], gpu)


@pytest.fixture
def start_compiled(start, tmp_path):
    def start_server(model, routes, compilation=(), **options):
        variables = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "HARNESS_GPU_COMPILE_MODE": "1"}
        compilation = {
            "mode": 3,
            "custom_ops": ["none"],
            "cudagraph_mode": "NONE",
            **dict(compilation),
        }
        options |= {"enforce_eager": False, "compilation_config": compilation}
        return start(model, routes, variables, skip_tokenizer_init=True, **options)

    return start_server


@ONLY_VLLM
@pytest.mark.parametrize(("family", "apart"), [("llama", 1), ("qwen3", 5), ("gemma3_text", 10)])
def test_under_inductor_each_add_is_inside_a_chain(
    start_compiled, size, gpu, family, apart, tmp_path
):
    """Only the norms that add no residual stay apart, and Gemma's last, which follows one."""
    model, runs = write(tmp_path / "model", family, size), []
    for _ in range(2):  # The second start finds the first's cache.
        with start_compiled(model, f"packed-linear,{ROUTE}") as server:
            assert_serves(server, model, FAMILIES[family], gpu)
            assert server.call("reports")[0]["routes"][ROUTE]["notes"] == [FUSED]
            runs.append(agreement.as_integers(server.call("log_probabilities", [PROMPT], 3)))
    assert runs[0] == runs[1]
    source = next((tmp_path / "cache").rglob("computation_graph.py")).read_text()
    assert source.count("= torch.ops.kernel_routes.routed_rms_norm") == apart
    assert "= torch.ops.kernel_routes.routed_act" not in source


@ONLY_VLLM
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_inductor_compiles_the_middle_layers_once(start_compiled, size, family, tmp_path):
    """As for a stock model. Each further piece would add about a second to a first start."""
    model = write(tmp_path / "model", family, size, layers=5)
    with start_compiled(model, f"packed-linear,{ROUTE}") as server:
        server.call("reports")
        assert "6 entries, 3 artifacts" in server.log


@ONLY_VLLM
@pytest.mark.parametrize(
    ("name", "ranks", "left"),
    [
        ("fuse_allreduce_rms", 2, "layernorm"),
        pytest.param("enable_qk_norm_rope_fusion", 1, "self_attn", marks=pytest.mark.gpu),
    ],
)
def test_a_norm_that_vllm_would_fuse_is_left_to_it(
    start_compiled, size, gpu, name, ranks, left, tmp_path
):
    if gpu and ranks > 1:
        pytest.skip("NCCL does not take two ranks on one GPU")
    model = write(tmp_path / "model", "qwen3", size)
    compilation = {"backend": "eager", "pass_config": {name: True}}
    with start_compiled(model, ROUTE, compilation, tensor_parallel_size=ranks) as server:
        declined = server.call("reports")[0]["routes"][ROUTE]["declined"]
        assert_serves(server, model, FAMILIES["qwen3"] - len(declined), gpu)
    assert [left in layer for layer in declined.keys() - {"model.norm"}] == [True] * 4
    assert all(name in reason for reason in declined.values())


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_a_norm_that_sglang_would_fuse_is_left_to_it(start, size, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    model = write(tmp_path, "qwen3", size)
    options = {"tp_size": 2, "flashinfer_allreduce_fusion_backend": "auto"}
    with start(model, ROUTE, skip_tokenizer_init=True, **options) as server:
        declined = server.call("reports")[0]["routes"][ROUTE]["declined"]
        assert_serves(server, model, 6, gpu)
    assert ["all-reduce" in reason for reason in declined.values()] == [True] * 5
