"""Calibration and the self-check in both engines. On the CPU, their variables turn them on."""

import pytest

from engine_harness import agreement, checkpoints, moe_checkpoints
from engine_harness.launch import EngineStoppedError

pytestmark = pytest.mark.full

PROMPTS = [[5, 17, 230, 9, 41], list(range(1, 50))]
ON = {"KERNEL_ROUTES_CALIBRATE": "1", "KERNEL_ROUTES_SELF_CHECK": "1"}
RANKS = {"vllm": "tensor_parallel_size", "sglang": "tp_size"}
EXPERT_PARALLEL = {"vllm": {"enable_expert_parallel": True}, "sglang": {"ep_size": 2}}
STAGES = {"vllm": "pipeline_parallel_size", "sglang": "pp_size"}


@pytest.fixture(autouse=True)
def needs_the_cpu(gpu):
    if gpu:
        pytest.skip("test_calibration_on_a_gpu.py has a GPU's tests")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return moe_checkpoints.write(tmp_path_factory.mktemp("moe"), "qwen3_moe", 0)


@pytest.fixture
def serve(start, engine, tmp_path):
    def start_server(model, routes, faults, variables=(), **options):
        ours = {"HARNESS_FAULTS": faults, "KERNEL_ROUTES_CACHE_DIR": str(tmp_path / "cache")}
        variables = ON | ours | dict(variables)
        if engine == "sglang":  # The harness names one, which `auto` would then leave in place.
            options["attention_backend"] = None
        return start(model, routes, variables, skip_tokenizer_init=True, **options)

    return start_server


def run(server):
    return [server.call("log_probabilities", [prompt], 3)[0] for prompt in PROMPTS]


def assert_right(server, model):
    found = run(server)
    assert agreement.compare(found, moe_checkpoints.score(model, PROMPTS, found)).mean < 2**-6
    return found


def test_ranks_keep_the_shapes_that_won_and_a_later_start_repeats_them(serve, engine, moe):
    """The head has 512 rows on each rank. The second start would time it ahead, if it did time."""
    options = {RANKS[engine]: 2}
    variables = {"HARNESS_LOSING_ROWS": "512"}
    if engine == "vllm":  # Its backend for the CPU is not the one that the route stands in for.
        options["moe_backend"] = "triton"
        variables["HARNESS_HOPPER_EXPERTS"] = "1"
    runs = []
    for timings in ("new", "cached"):
        with serve(moe, "auto", "given-times", variables, **options) as server:
            before = server.call("reports")
            runs.append(assert_right(server, moe))
            for old, report in zip(before, server.call("reports"), strict=True):
                assert report["routes"].keys() == {"packed-linear", "packed-experts", "packed-kv"}
                assert report["self_checks"].keys() == report["routes"].keys()
                assert "0.90x" in report["routes"]["packed-linear"]["declined"]["lm_head"]
                for name, found in report["routes"].items():
                    assert found["kept"] == {}
                    assert (found["extra_bytes"] < 0) == (name != "packed-kv")
                    calls = old["routes"][name]["calls"]
                    assert calls
                    assert all(found["calls"][layer] > count for layer, count in calls.items())
            rows = [line.split() for line in server.log.splitlines() if "512 x 256" in line]
            assert [row[-5:] for row in rows] == [["100.0", "0.90", "default", "stock", timings]]
            rows = [line.split() for line in server.log.splitlines() if " heads on " in line]
            assert [row[-2:] for row in rows] == [["ours", timings]]
        variables.pop("HARNESS_LOSING_ROWS", None)
    assert runs[0] == runs[1]


def test_a_dense_model_with_a_tied_head_is_served_whole(serve, tmp_path):
    """Its attention is timed behind, so that stays with the engine."""
    size = checkpoints.TINY | {"tie_word_embeddings": True}
    model = checkpoints.write_qwen(tmp_path / "model", size, seed=0)
    variables = {"HARNESS_LOSING_ROWS": str(size["num_attention_heads"])}
    with serve(model, "auto", "given-times", variables) as server:
        assert_right(server, model)
        (report,) = server.call("reports")
    assert "packed-kv" not in report["routes"]
    assert "timed it at 0.90x" in report["left_out"]["packed-kv"]
    found = report["routes"]["packed-linear"]
    assert (len(found["calls"]), found["declined"], found["kept"]) == (5, {}, {})
    assert min(found["calls"].values()) > 0
    assert report["self_checks"] == {"packed-linear": 5}  # Four shapes, and the lookup.
    assert "no layer of its kind" in report["left_out"]["packed-experts"]


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_a_head_that_is_torchs_own_embedding_is_timed_too(serve, tmp_path):
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    size = {name: value for name, value in checkpoints.TINY.items() if isinstance(value, int)}
    size |= {"num_hidden_layers": 1, "tie_word_embeddings": True, "layer_types": ["full_attention"]}
    Gemma3ForCausalLM(Gemma3TextConfig(**size)).bfloat16().save_pretrained(tmp_path / "model")
    with serve(tmp_path / "model", "auto", "given-times") as server:
        assert_right(server, tmp_path / "model")
        found = server.call("reports")[0]["routes"]["packed-linear"]
    assert (len(found["calls"]), found["declined"], found["kept"]) == (5, {}, {})


def test_a_slow_kernel_is_dropped(serve, moe):
    with serve(moe, "auto,-packed-experts,-packed-kv", "slow-linear") as server:
        assert_right(server, moe)
        (report,) = server.call("reports")
        assert report["routes"] == {}
        assert "won on no shape" in report["left_out"]["packed-linear"]


@pytest.mark.parametrize(
    ("fault", "split", "words"),
    [("wrong-linear", RANKS, "torch's"), ("wrong-packing", STAGES, "did not unpack")],
    ids=["kernel", "packing"],
)
def test_a_fault_on_one_rank_takes_the_route_from_all(serve, engine, moe, fault, split, words):
    variables = {"HARNESS_FAULTY_RANK": "1", "KERNEL_ROUTES_CACHE_DIR": "off"}
    has_attention = split is RANKS  # SGLang's pipelines keep their own attention anyway.
    routes = "auto,-packed-experts" if has_attention else "auto,-packed-experts,-packed-kv"
    options = {split[engine]: 2}
    faults = f"{fault},wrong-attention,given-times"
    with serve(moe, routes, faults, variables, **options) as server:
        assert_right(server, moe)
        reports = server.call("reports")
        assert len(reports) == 2
        for report in reports:
            assert report["routes"] == {}
            assert report["left_out"]["packed-linear"].startswith("on rank 1, The self-check")
            assert words in report["left_out"]["packed-linear"]
            if has_attention:
                reason = report["left_out"]["packed-kv"]
                assert reason.startswith("on rank 1, The self-check failed for attention")


@pytest.mark.parametrize(
    ("route", "fault"),
    [
        ("packed-linear", "wrong-linear"),
        ("packed-linear", "wrong-packing"),
        ("packed-experts", "wrong-experts"),
        ("packed-kv", "wrong-attention"),
        ("norm-activation", "wrong-norm"),
    ],
)
def test_a_fault_in_a_named_route_stops_the_server(serve, moe, route, fault):
    message = f"{route}, set by KERNEL_ROUTES, cannot run. The self-check failed"
    with serve(moe, route, fault) as server:
        with pytest.raises(EngineStoppedError):
            server.call("reports")
        assert message in server.log


def test_the_routes_that_must_be_named_are_checked_too(serve, engine, moe):
    options = {RANKS[engine]: 2} | EXPERT_PARALLEL[engine]
    with serve(moe, "on-policy", "", {"HARNESS_EXPERT_PARALLEL": "1"}, **options) as server:
        for report in server.call("reports"):
            assert report["self_checks"].keys() == report["routes"].keys()
            assert len(report["routes"]) == 7
        assert "calibrated" not in server.log


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_graph_is_not_reused_after_another_verdict(serve, moe, tmp_path):
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    variables["KERNEL_ROUTES_CACHE_DIR"] = "off"
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    for losing in ("512", "256"):  # qkv_proj, and then o_proj.
        given = variables | {"HARNESS_LOSING_ROWS": losing}
        with serve(moe, "auto,-packed-experts", "given-times", given, **options) as server:
            assert_right(server, moe)
            calls = server.call("reports")[0]["routes"]["packed-linear"]["calls"]
            assert len(calls) == 3
            assert min(calls.values()) > 0


def test_the_model_specific_routes_are_checked_at_their_layers_sizes(start, tiny):
    with start(tiny, "aux-gemv-exact", ON, layers="v4") as layers:
        layers.call("start", "aux-gemv-packed")
        assert layers.call("report")["self_checks"] == {"aux-gemv-packed": 10}
        _, report = layers.call("run_gated", "gated-residual", False, [1])
        assert report["self_checks"]["gated-residual"] > 0


def test_an_ordinary_start_on_the_cpu_tries_nothing(start, moe):
    with start(moe, "packed-linear", skip_tokenizer_init=True) as server:
        assert server.call("reports")[0]["self_checks"] == {}
