"""By default SGLang replays prefill from CUDA graphs too. The other tests turn that off."""

import re

import pytest

from engine_harness import agreement, checkpoints
from engine_harness.agreement import as_integers

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("engine", ["sglang"], indirect=True)]
EAGER = {"skip_tokenizer_init": True}
# One size for the decode kernel, and one for the large-batch kernel.
GRAPHS = EAGER | {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [8, 64]}
PROMPTS = [[5, 17, 230, 9, 41], list(range(1, 51))]
NOISE = 2**-6


def run(server):
    return [server.call("log_probabilities", [prompt], 4)[0] for prompt in PROMPTS]


def prefills_by_graph(server):
    server.call("reports")  # Waits until the scheduler is idle, and so has logged.
    return set(re.findall(r"Prefill batch.*cuda graph: (\w+)", server.log))


def test_replays_agree_with_stock_and_follow_an_update(engine, start, tiny):
    with (
        start(tiny, "off", **GRAPHS) as stock,
        start(tiny, "packed-linear", **GRAPHS) as cold,
        start(tiny, "packed-linear", load_format="dummy", **GRAPHS) as updated,
    ):
        expected = run(cold)
        assert agreement.compare(run(stock), expected).largest <= NOISE
        assert run(updated) != expected
        updated.call("update_from_disk", str(tiny))
        assert as_integers(run(updated)) == as_integers(expected)
        assert prefills_by_graph(updated) == {"True"}
        (report,) = updated.call("reports")
        assert [n > 0 for n in report["routes"]["packed-linear"]["calls"].values()] == [True] * 5


def test_deterministic_replays_have_the_bits_of_eager_prefill(engine, start, size, tmp_path):
    model = checkpoints.write_qwen(tmp_path, size | {"num_hidden_layers": 2}, seed=0)
    routes = "packed-linear,deterministic-linear"
    # With the harness's Triton attention and pages of one token, attention would stay SGLang's.
    mode = {"enable_deterministic_inference": True, "page_size": 16}
    with (
        start(model, routes, **mode, **EAGER) as eager,
        start(model, routes, **mode, **GRAPHS) as replayed,
    ):
        assert as_integers(run(replayed)) == as_integers(run(eager))
        assert (prefills_by_graph(eager), prefills_by_graph(replayed)) == ({"False"}, {"True"})
        (report,) = replayed.call("reports")
        calls = report["routes"]["deterministic-linear"]["calls"]
        assert [n > 0 for n in calls.values()] == [True] * 11  # With two of attention.
