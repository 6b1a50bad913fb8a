import json
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from engine_harness.layers.v4.model import HIDDEN
from kernel_routes.engines import registration
from kernel_routes.errors import ConfigError
from kernel_routes.tools.recording import recorder
from kernel_routes.validate.suite.definitions.linear import SMALL_BATCH
from kernel_routes.validate.trace.writer import TraceWriter

_OFF_BY_ONE = """
from kernel_routes import ops
def run(*inputs): return ops.topk(*inputs) + 1
"""


def recorded(folder, definition):
    paths = folder.glob(f"workloads/*/{definition}.jsonl")
    return [json.loads(line)["workload"] for p in paths for line in p.read_text().splitlines()]


def test_calls_recorded_in_the_engine_replay(layers, engine, tmp_path):
    folder = tmp_path / "calls"
    topk = "qsa_topk" if engine == "vllm" else "qsa_topk_offset"
    layers.call("record", str(folder))
    (linear,) = recorded(folder, "linear_small_batch")
    x = linear["inputs"]["x"]
    assert (x["strides"], x["storage_offset"]) == ([2 * HIDDEN, 1], HIDDEN)
    assert "indices" in recorded(folder, topk)[0]["outputs"]

    TraceWriter(folder).solution("topk-wrong", definition=topk, source=_OFF_BY_ONE)
    command = [sys.executable, "-m", "kernel_routes", "validate", folder, "--json"]
    options = [f"--solution=*-{name}" for name in ("exact", "packed", "wrong")]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    statuses = {s["solution"]: s["status"] for s in json.loads(result.stdout)["solutions"]}
    assert statuses.pop("topk-wrong") == "failed"
    assert {f"{topk}-exact", "linear_small_batch-packed"} <= statuses.keys()
    assert set(statuses.values()) == {"passed"}


def gemm(x, weight):
    return x @ weight.T


@pytest.fixture
def call(tmp_path, monkeypatch):
    """A recorded GEMM with a 4 x 8 weight."""
    monkeypatch.setenv("KERNEL_ROUTES_RECORD", str(tmp_path))
    hook = recorder.hook("any:f", (), lambda c: (SMALL_BATCH, (c["x"], c["weight"], None)))
    return lambda x: hook.wrapper(gemm, x, x.new_ones(4, 8))


def ones(tokens):
    return torch.ones(tokens, 8, dtype=torch.bfloat16)


def tokens_in(folder):
    return [workload["axes"]["tokens"] for workload in recorded(folder, SMALL_BATCH.name)]


def test_only_the_first_few_layouts_are_kept(call, tmp_path):
    for tokens in range(1, 12):
        call(ones(tokens)), call(ones(tokens))
    assert tokens_in(tmp_path) == list(range(1, recorder.MOST_CALLS + 1))


def test_calls_past_the_size_bound_are_left_out(call, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 230)  # A call takes 64, and 24 a token.
    for tokens in (30, 1, 4, 2, 3):
        call(ones(tokens))
    assert tokens_in(tmp_path) == [1, 2]


def test_nothing_is_recorded_in_a_warm_up_or_a_trace(call, tmp_path):
    recorder.paused(call, ones(1))
    torch.compile(call, backend="eager", fullgraph=True)(ones(2))
    with FakeTensorMode():
        call(ones(3))
    call(ones(4))
    assert tokens_in(tmp_path) == [4]


@pytest.mark.gpu
def test_nothing_is_recorded_in_a_capture(call, tmp_path):
    x = ones(2).cuda()
    call(x[:1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        call(x)
    assert tokens_in(tmp_path) == [1]


def test_a_call_that_fits_no_definition_is_served_with_a_warning(call, tmp_path, caplog):
    assert call(ones(1).half()).tolist() == [[8] * 4]
    assert tokens_in(tmp_path) == []
    assert "torch.float16, not torch.bfloat16" in caplog.text


def test_a_folder_that_cannot_be_made_stops_the_server(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNEL_ROUTES_RECORD", str(tmp_path / "file" / "calls"))
    with pytest.raises(ConfigError, match="KERNEL_ROUTES_RECORD cannot be used"):
        registration.register("sglang")
