"""Three servers on a tiny model with biases: at TP 2 on the CPU, and with CUDA graphs on a GPU."""

import contextlib
from types import SimpleNamespace

import pytest

from engine_harness import agreement, checkpoints
from engine_harness.launch import other_release
from support.estimates import assert_foreseen

PROMPTS = [[5, 17, 230, 9, 41], [700, 3, 88]]
LONG_PROMPT = [list(range(1, 70))]
# BF16 logits near 1 lie 2^-7 apart. Other weights move log-probabilities fifty times as far.
NOISE = 2**-6
LAYERS = 5


@pytest.fixture(scope="session")
def files(tmp_path_factory, tiny, size):
    folder = tmp_path_factory.mktemp("updates")
    return SimpleNamespace(
        real=str(tiny),
        other=str(checkpoints.write_qwen(folder / "other", size, 1)),
        lora=str(checkpoints.write_lora(folder / "lora", size)),
    )


@pytest.fixture(scope="module")
def servers(engine, start, files, gpu):
    ranks = 1 if gpu else 2
    options = {"skip_tokenizer_init": True}
    lora = {"enable_lora": True}
    if engine == "vllm":
        options["tensor_parallel_size"] = ranks
        if other_release(engine) is None:  # Older loaders cannot see through LoRA's wrappers.
            options |= lora
    else:
        options["tp_size"] = ranks
        lora["lora_paths"] = [f"adapter={files.lora}"]
        lora["lora_backend"] = "triton" if gpu else "torch_native"
    with contextlib.ExitStack() as stack:
        stock = stack.enter_context(start(files.real, "off", **options | lora))
        cold = stack.enter_context(start(files.real, "packed-linear,gather", **options | lora))
        # SGLang cannot load an adapter beside dummy weights.
        dummy = start(files.real, "packed-linear", load_format="dummy", **options)
        updated = stack.enter_context(dummy)
        yield SimpleNamespace(stock=stock, cold=cold, updated=updated, ranks=ranks)


def run(server, prompts=PROMPTS, tokens=4, **options):
    # One at a time: how the scheduler would batch them is a matter of timing.
    return [server.call("log_probabilities", [p], tokens, **options)[0] for p in prompts]


def route_of_each_rank(server):
    return [report["routes"]["packed-linear"] for report in server.call("reports")]


def test_every_layer_runs_on_every_rank_and_agrees_with_stock(servers):
    assert agreement.compare(run(servers.stock), run(servers.cold)).largest <= NOISE
    ranks = route_of_each_rank(servers.cold)
    assert len(ranks) == servers.ranks
    for found in ranks:
        assert found["calls"] == ranks[0]["calls"]
        assert len(found["calls"]) == LAYERS
        assert min(found["calls"].values()) > 0
        assert (found["declined"], found["kept"]) == ({}, {})
    assert servers.stock.call("reports") == []


def test_explain_foresees_each_rank(servers, files):
    for report in servers.updated.call("reports"):
        assert_foreseen(report, files.real, servers.ranks)


def test_a_large_batch_is_served_from_the_packed_weights(servers):
    before = route_of_each_rank(servers.cold)[0]["calls"]
    runs = [run(server, LONG_PROMPT, tokens=1) for server in (servers.stock, servers.cold)]
    assert agreement.compare(*runs).largest <= NOISE
    after = route_of_each_rank(servers.cold)[0]["calls"]
    assert all(after[name] > before[name] for name in after)


@pytest.mark.parametrize("update", ["update_from_disk", "update_in_session", "update_directly"])
def test_an_update_equals_a_cold_start(servers, files, update, engine):
    if (engine, update) == ("sglang", "update_directly"):
        pytest.skip("SGLang runs no outside code in its workers")
    expected = run(servers.cold)
    assert run(servers.updated) != expected  # Dummy weights at first, then `other`.
    servers.updated.call(update, files.real)
    assert run(servers.updated) == expected
    for found in route_of_each_rank(servers.updated):
        assert (found["kept"], found["extra_bytes"] < 0) == ({}, True)
    servers.updated.call(update, files.other)


def test_gather_carries_the_logits_and_changes_no_bit(servers, files):
    if servers.ranks == 1:
        pytest.skip("NCCL does not take two ranks on one GPU")

    def gathers():
        return [r["routes"]["gather"]["calls"]["TP, by Gloo"] for r in servers.cold.call("reports")]

    servers.updated.call("update_from_disk", files.real)
    before = gathers()
    without = run(servers.updated)
    servers.updated.call("update_from_disk", files.other)
    assert run(servers.cold) == without
    assert [new - old for old, new in zip(before, gathers(), strict=True)] == [4 * len(PROMPTS)] * 2


def test_an_adapter_changes_the_output_as_it_does_in_stock(servers, files):
    stock, routed = (run(server, lora=files.lora) for server in (servers.stock, servers.cold))
    assert agreement.compare(stock, routed).largest <= NOISE
    assert agreement.compare(run(servers.cold), routed).largest > 10 * NOISE
