"""What the older releases lack. `make test-older` runs these, beside the tests that still apply."""

import pytest

from engine_harness import checkpoints
from engine_harness.launch import EngineStoppedError, other_release

UNSUPPORTED = ("gated-residual", "exact-topk", "shard-projections")
ALSO_MARKED = {"vllm": ("packed-experts", "deterministic-experts"), "sglang": ("on-policy",)}


@pytest.fixture(scope="session", autouse=True)
def only_older(engine):
    if other_release(engine) is None:
        pytest.skip("`make test-older` runs this")


def test_the_audit_names_the_unsupported_routes_and_no_other(layers, engine):
    status, report = layers.call("audit", {})
    broken = {fit["name"] for fit in report["results"] if fit["is_broken"]}
    assert (status, broken) == (1, {*UNSUPPORTED, *ALSO_MARKED[engine]})


def test_auto_leaves_them_out_and_runs_the_rest(layers):
    layers.call("start_auto")
    report = layers.call("report")
    assert set(report["routes"]) == {"aux-gemv-exact", "packed-linear", "norm-activation"}
    left_out = {"gated-residual", "exact-topk", "packed-experts", "packed-kv"}
    assert set(report["left_out"]) == left_out


@pytest.mark.parametrize("route", UNSUPPORTED)
def test_a_named_route_stops_the_server(start, tiny, route):
    with start(tiny, f"gather,{route}", skip_tokenizer_init=True) as server:
        with pytest.raises(EngineStoppedError):
            server.call("reports")
        (line, *_) = (
            line for line in server.log.splitlines() if ", cannot run. " in line and route in line
        )
        assert "hook target" in line


def test_calls_are_recorded_without_the_newer_models(start, tiny, tmp_path):
    variables = {"KERNEL_ROUTES_RECORD": str(tmp_path)}
    with start(tiny, "off", variables, skip_tokenizer_init=True) as server:
        server.call("log_probabilities", [[5, 17, 230]], 2)
    assert list(tmp_path.glob("workloads/*/linear_small_batch.jsonl"))


def test_an_update_with_more_escapes_is_served(start, tiny, size, tmp_path):
    def zero_half_the_rows(name, tensor):
        if "down_proj" in name:
            tensor[::2] = 0

    sparse = checkpoints.write_qwen(tmp_path, size, 2, edit=zero_half_the_rows)
    with (
        start(tiny, "packed-linear", skip_tokenizer_init=True) as server,
        start(sparse, "packed-linear", skip_tokenizer_init=True) as cold,
    ):
        server.call("update_in_session", str(sparse))
        updated, expected = (s.call("log_probabilities", [[5, 17, 230]], 2) for s in (server, cold))
        assert updated == expected
