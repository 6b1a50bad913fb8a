"""One run over a folder in which each solution has one planted fault."""

import json
import os
import time
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.validate.trace.writer import Argument, Random, TraceWriter

pytestmark = pytest.mark.xdist_group("validate-faults")

SOURCE = """
import ctypes, itertools, os, time, torch
calls = itertools.count()
def run(x{destinations}):
    y, best = x * 2, (x.argmax(1) + 1000).int()
    {line}
    return y, best
"""
# By solution: its line, and the cause and stage that the validator must give.
FAULTS = {
    "mutates": ("x[0, 0] += 1", "mutated_input", "call"),
    "transposes": ("x.t_()", "mutated_input", "call"),
    "off-by-one": ("best[-1] += 1", "mismatch", "call"),
    "unwritten": ("z = torch.empty_like(y); z[1:] = y[1:]; y = z", "unwritten", "call"),
    "nan": ("y[0, 1] = torch.nan", "non_finite", "call"),
    "dtype": ("y = y.double()", "dtype", "call"),
    "shape": ("y = y[None]", "shape", "call"),
    "device": ("y = y.to('meta')", "device", "call"),
    "late-drift": ("y += 1e-4 * (next(calls) == 3)", "unrepeatable", "repeat"),
    "ignores-strides": ("y = 2 * x.as_strided(x.shape, (8, 1))", "non_finite", "strided"),
    "ignores-offset": ("y = 2 * x.as_strided(x.shape, x.stride(), 0)", "non_finite", "offset"),
    "raises": ("raise ValueError('no')", "error", "call"),
    "syntax": ("y = = 1", "load", "load"),
    "segfault": ("ctypes.string_at(0)", "crash", None),
    "exits": ("raise SystemExit(0)", "crash", None),
}
FILL = "out.copy_(y); index.copy_(best)"
DESTINATION_FAULTS = {
    "skips-an-element": ("out.copy_(y); index[1:] = best[1:]", "unwritten", "call"),
    "overruns": (f"{FILL}; index.as_strided((len(x) + 1,), (1,))[-1] = 7", "overrun", "call"),
}
SOUND = {
    "right": "print('chatter'); os.write(1, b'more')",
    "slow": "time.sleep(0.01)",
    "rough": "y += 1e-4",
    "dense-only": "assert x.is_contiguous(), 'dense rows only'",
    "small-only": "if len(x) > 3: raise NotImplementedError('too many rows')",
    "imports-late": "import a_package_that_is_absent",
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path_factory, run_validator):
    folder = tmp_path_factory.mktemp("faults")
    writer = TraceWriter(folder)
    matrix = Argument(("rows", "columns"), torch.float32)
    writer.definition(
        "peak",
        op_type="test",
        axes={"rows": None, "columns": 8},
        inputs={"x": matrix},
        outputs={"y": matrix, "best": Argument(("rows",), torch.int32)},
        reference=f"def run(x):\n    print(file=open({str(folder / 'references')!r}, 'a'))\n"
        "    return x + x, x.max(1).indices.int() + 1000\n",
        policy={
            "outputs": {"y": {"atol": 1e-3}},
            "diagnostic": {"outputs": {"y": {"exact": True}}},
        },
    )
    for rows in (3, 5):
        writer.workload("peak", {"x": Random((rows, 8))}, name=f"rows-{rows}")

    def add(name, line="pass", fills=False, **options):
        source = SOURCE.format(destinations=", out, index" * fills, line=line)
        writer.solution(
            name, definition="peak", source=source, destination_passing=fills, **options
        )

    for name, (line, *_) in (FAULTS | DESTINATION_FAULTS).items():
        add(name, line, fills=name in DESTINATION_FAULTS)
    for name, line in SOUND.items():
        add(name, line)
    add("fills", FILL, fills=True)
    add("needs-a-package", dependencies=["torch>=2", "a-package-that-is-absent >= 1"])
    add("needs-a-gpu", hardware=["sm_10"])
    jobs = str(min(16, len(os.sched_getaffinity(0))))
    options = ("--device", request.param, "--jobs", jobs, "--repeats", "4", "--json")
    return run_validator(folder, folder, *options)


@pytest.mark.parametrize("name", FAULTS | DESTINATION_FAULTS)
def test_a_planted_fault_is_caught(run, name):
    _, cause, stage = (FAULTS | DESTINATION_FAULTS)[name]
    found = run.solutions[name]
    assert (found["status"], found["cause"], found["stage"]) == ("failed", cause, stage)
    assert found["eager_us"] is None


def test_the_faults_cost_no_other_solution(run):
    passed = {name for name, found in run.solutions.items() if found["status"] == "passed"}
    assert passed == {"right", "slow", "rough", "dense-only", "fills"}
    assert run.status == 1
    assert json.loads(run.printed) == run.summary


def test_a_crash_names_its_signal_and_line(run):
    first, second = (row for row in run.rows if row["solution"] == "segfault")
    assert "Segmentation fault" in first["message"]
    assert 'main.py", line 6' in first["log"]
    assert (second["status"], second["cause"]) == ("not_run", "not_reached")


def test_what_could_not_run_is_no_pass(run):
    for name, status, cause, message in (
        ("needs-a-package", "not_run", "missing_dependency", "needs a-package-that-is-absent"),
        ("imports-late", "not_run", "missing_dependency", "needs a_package_that_is_absent"),
        ("needs-a-gpu", "not_run", "hardware", "needs sm_10"),
        ("small-only", "partial", "unsupported", "too many rows"),
    ):
        found = run.solutions[name]
        assert (found["status"], found["cause"], found["message"]) == (status, cause, message)


def test_the_diagnostic_and_a_refused_view_show_beside_a_pass(run):
    assert run.solutions["right"]["diagnostic"] == "passed"
    assert run.solutions["rough"]["diagnostic"] == "failed"
    assert "y differs" in run.solutions["rough"]["diagnostic_message"]
    assert run.solutions["dense-only"]["notes"] == [
        "strided: refused: AssertionError: dense rows only"
    ]


def test_each_reference_is_computed_once(run):
    assert (run.output / "references").read_text() == "\n\n"


def test_the_preferred_solution_is_the_fastest_that_passed_everything(run):
    choice = run.summary["preferred"]["peak"][run.summary["hardware"]["arch"]]
    means = {candidate["solution"]: candidate["mean_us"] for candidate in choice["candidates"]}
    assert set(means) == {"right", "slow", "rough", "dense-only", "fills"}
    assert choice["solution"] == min(means, key=means.get)
    assert choice["not_eligible"]["small-only"] == "partial"
    assert run.solutions["slow"]["eager_us"] > 10_000
    on_gpu = run.summary["hardware"]["device"] == "cuda"
    assert choice["basis"] == ("graph_us" if on_gpu else "eager_us")
    assert (run.solutions["right"]["graph_us"] is not None) == on_gpu


def test_results_carry_versions_and_hashes(run):
    assert {row["versions"]["torch"] for row in run.rows} == {torch.__version__}
    assert len({row["sha256"]["solution"] for row in run.rows}) == len(run.solutions)
    assert len({row["sha256"]["workload"] for row in run.rows}) == 2


def test_flashinfer_bench_reads_the_folder_and_its_traces(run):
    data = pytest.importorskip("flashinfer_bench.data")
    traces = data.TraceSet.from_path(run.output)
    statuses = {trace.solution: trace.evaluation.status.value for trace in traces.traces["peak"]}
    assert {name for name, status in statuses.items() if status == "PASSED"} == {
        name for name, found in run.solutions.items() if found["status"] in ("passed", "partial")
    }
    assert statuses["off-by-one"] == "INCORRECT_NUMERICAL"
    assert statuses["dtype"] == "INCORRECT_DTYPE"
    assert statuses["segfault"] == "RUNTIME_ERROR"
    assert "needs-a-package" not in statuses


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_hang_costs_only_its_solution_and_leaves_no_process(doubling, tmp_path, run_validator):
    source = (
        "import subprocess\ndef run(x):\n    child = subprocess.Popen(['sleep', '60'])\n"
        f"    print(child.pid, file=open({str(tmp_path / 'pid')!r}, 'w'), flush=True)\n"
        "    child.wait()\n"
    )
    doubling.solution("hangs", definition="double", source=source)
    run = run_validator(doubling.folder, tmp_path / "out", "--device", "cpu", "--timeout", "4")
    assert run.solutions["hangs"]["cause"] == "timeout"
    assert run.solutions["times-two"]["status"] == "passed"
    assert "hangs: timeout (three): no result in 4 s" in run.printed
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 5
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(pid)


@pytest.mark.gpu
def test_graphs_are_checked_and_a_host_sync_only_costs_the_graph(doubling, tmp_path, run_validator):
    stale = (
        "import torch\ndef run(x):\n"
        "    return x * (3 if torch.cuda.is_current_stream_capturing() else 2)\n"
    )
    syncs = "def run(x):\n    x.sum().item()\n    return 2 * x\n"
    doubling.solution("stale", definition="double", source=stale)
    doubling.solution("syncs", definition="double", source=syncs)
    found = run_validator(doubling.folder, tmp_path / "out", "--jobs", "3").solutions
    assert (found["stale"]["cause"], found["stale"]["stage"]) == ("mismatch", "graph")
    assert (found["syncs"]["status"], found["syncs"]["graph_us"]) == ("passed", None)
    assert 0 < found["times-two"]["graph_us"] < 20
