"""Whole runs: recorded calls, state, preparation, other dialects and the command's options."""

import itertools
import json

import pytest

from kernel_routes.cli import main

torch = pytest.importorskip("torch")

from kernel_routes.validate.trace.writer import Argument, snapshot

CPU = ("--device", "cpu")


def test_a_recorded_call_replays_in_its_layout(doubling, tmp_path, run_validator):
    x = torch.randn(3, 10)[:, 3:7]
    for name, error in (("exact", 0), ("high", 0.0008), ("wrong", 1)):
        doubling.workload("double", {"x": x}, outputs={"y": 2 * x + error}, name=name)
    spy = (
        "def run(x):\n    if (x.stride(), x.storage_offset()) != ((10, 1), 3):\n"
        "        raise NotImplementedError\n    return 2 * x\n"
    )
    doubling.solution("spy", definition="double", source=spy)
    doubling.solution("low", definition="double", source="def run(x):\n    return 2 * x - 0.0008\n")
    run = run_validator(doubling.folder, tmp_path / "out", *CPU)
    rows = {(row["solution"], row["workload"]): row for row in run.rows}
    assert rows["spy", "three"]["status"] == "not_run"
    assert rows["spy", "exact"]["checks"]["recorded"] == "passed"
    assert (rows["low", "high"]["cause"], rows["low", "high"]["stage"]) == ("mismatch", "recorded")
    assert rows["times-two", "wrong"]["status"] == "passed"
    assert "the recording itself breaks" in rows["times-two", "wrong"]["checks"]["recorded"]


def test_state_may_change_where_the_policy_permits(doubling, tmp_path, run_validator):
    state = Argument(("rows", "columns"), torch.bfloat16)
    doubling.definition(
        "step",
        op_type="state",
        axes={"rows": None, "columns": None},
        inputs={
            "state": state,
            "by": Argument(None, torch.float32),
            "bias": Argument(("columns",), torch.bfloat16, optional=True),
        },
        outputs={"after": state},
        reference="def run(state, by, bias):\n    assert bias is None\n    return state + by\n",
        policy={"mutates": ["state"], "outputs": {"after": {"exact": True}}},
    )
    values = torch.zeros(2, 4, dtype=torch.bfloat16)
    before = snapshot(values)
    doubling.workload("step", {"state": before, "by": 1.5}, outputs={"after": values.add_(1.5)})
    doubling.workload("step", {"state": values[:0], "by": 1.0, "bias": None})
    head = "def run(state, by, bias):\n"
    spills = "    if len(state):\n        state.as_strided((1,), (1,), 4).fill_(state[1, 0])\n"
    tail = "    return state.add_(by)\n"
    doubling.solution("in-place", definition="step", source=head + tail)
    doubling.solution("spills", definition="step", source=head + spills + tail)
    run = run_validator(doubling.folder, tmp_path / "out", *CPU, "--definition", "st*")
    assert set(run.solutions) == {"in-place", "spills"}
    assert run.solutions["in-place"]["status"] == "passed"
    assert run.solutions["spills"]["message"] == "2 bytes next to the input state were changed"


def test_preparation_is_not_timed_and_run_is_still_checked(doubling, tmp_path, run_validator):
    source = (
        "import time\ndef prepare(x):\n    time.sleep(0.05)\n    return lambda x: 2 * x\n"
        "def run(x):\n    time.sleep(0.05)\n    return {} * x\n"
    )
    for factor in (2, 3):
        doubling.solution(
            f"p{factor}", definition="double", source=source.format(factor), prepare=True
        )
    found = run_validator(doubling.folder, tmp_path / "out", *CPU, "--solution", "p?").solutions
    assert found["p2"]["eager_us"] < 25_000
    assert (found["p3"]["cause"], found["p3"]["stage"]) == ("mismatch", "unprepared")


def test_checks_run_side_by_side_and_timing_alone(doubling, tmp_path, run_validator):
    # Each waits on import for the other, and then logs its calls.
    source = f"""
import os, time
open({str(tmp_path)!r} + f"/{{os.getpid()}}.here", "w").close()
while sum(name.endswith(".here") for name in os.listdir({str(tmp_path)!r})) < 2:
    time.sleep(0.01)
def run(x):
    time.sleep(0.005)
    with open({str(tmp_path / "calls")!r}, "a") as file:
        file.write(f"{{os.getpid()}} ")
    return 2 * x
"""
    for name in ("twin-a", "twin-b"):
        doubling.solution(name, definition="double", source=source)
    options = ("--solution", "twin-*", "--jobs", "2", "--timeout", "30")
    assert run_validator(doubling.folder, tmp_path / "out", *CPU, *options).status == 0
    timed = (tmp_path / "calls").read_text().split()[10:]  # After five checking calls each.
    assert len(list(itertools.groupby(timed))) == 2


def test_a_public_data_set_with_an_fi_trace_definition(tmp_path, run_validator):
    row = {"shape": ["batch", "width"], "dtype": "float32"}
    spec = {"language": "python", "target_hardware": ["CPU"], "entry_point": "src/main.py::go"}
    sources = {
        "src/main.py": "from .half import HALF\ndef go(x, codes, gain, scale, mode, out):\n"
        "    out.copy_(x.sigmoid() * 2 * HALF * scale + codes)\n",
        "src/half.py": "HALF = 0.5\n",
    }
    solution = {
        "name": "naïve/../gate",
        "definition": "gate",
        "spec": spec,
        "sources": [{"path": path, "content": content} for path, content in sources.items()],
    }
    inputs = {"x": {"type": "random"}, "scale": {"type": "scalar", "value": 2}}
    inputs["mode"] = {"type": "scalar", "value": "NHD"}
    files = {
        "definitions/gate.json": {
            "name": "gate",
            "op_type": "../act",
            "tags": ["fi_api:flashinfer.gate"],
            "axes": {"batch": {"type": "var"}, "width": {"type": "const", "value": 4}},
            "constraints": ["batch < 4", "width is what the model says"],
            "inputs": {
                "x": row,
                "codes": {"shape": ["1", "width"], "dtype": "uint8"},
                "gain": {"shape": ["width"], "dtype": "unknown", "optional": True},
                "scale": {"shape": None, "dtype": "float32"},
                "mode": {"shape": None, "dtype": "string"},
            },
            "outputs": {"y": {**row, "dtype": "unknown"}},
            "reference": "def _helper(x):\n    return F.sigmoid(x)\n@torch.no_grad()\n"
            "def _gate_reference(codes, x, gain: Optional[int], scale, mode):\n"
            "    assert mode == 'NHD'\n    return _helper(x) * scale + codes\n",
        },
        "solutions/a/gate.json": solution,
        "solutions/b/cuda.json": {**solution, "name": "cuda", "spec": {**spec, "language": "cuda"}},
        "workloads/2.jsonl": {
            "definition": "gate",
            "workload": {"uuid": "2", "axes": {"batch": 2}, "inputs": inputs},
        },
        "workloads/9.jsonl": {
            "definition": "gate",
            "workload": {"uuid": "9", "axes": {"batch": 9}, "inputs": inputs},
        },
    }
    for name, document in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(document))
    run = run_validator(tmp_path, tmp_path / "out", *CPU)
    causes = {(row["solution"], row["workload"]): row["cause"] for row in run.rows}
    assert causes == {
        ("naïve/../gate", "2"): None,
        ("naïve/../gate", "9"): "reference",
        ("cuda", "2"): "language",
        ("cuda", "9"): "language",
    }
    assert "breaks the constraint batch < 4" in run.printed

    nothing_ran = run_validator(tmp_path, tmp_path / "again", *CPU, "--solution", "cuda")
    assert (nothing_ran.status, nothing_ran.summary["passed"]) == (1, False)


def test_results_never_replace_a_file(doubling, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert [main(["validate", "folder", *CPU]) for _ in range(2)] == [0, 0]
    first, _ = (tmp_path / "kernel-routes-results").iterdir()
    before = (first / "results.jsonl").read_bytes()
    assert main(["validate", "folder", "--output", str(first)]) == 2
    assert "results.jsonl exists" in capsys.readouterr().err
    assert main(["validate", "--keep-suite", "--output", "folder"]) == 2
    assert "is not empty" in capsys.readouterr().err
    assert (first / "results.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--solution", "times-too"], "Did you mean times-two?"),
        (["--definition", "doubel"], "Did you mean double?"),
        (["--jobs", "0"], "--jobs must be"),
        (["--repeats", "1"], "--repeats must be"),
        (["--timeout", "nan"], "--timeout must be"),
    ],
)
def test_a_bad_option_exits_2(doubling, tmp_path, capsys, options, message):
    assert main(["validate", str(doubling.folder), "--output", str(tmp_path / "o"), *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_the_help_warns_that_a_folders_code_runs(capsys):
    with pytest.raises(SystemExit):
        main(["validate", "--help"])
    assert "Validating a folder runs its code" in " ".join(capsys.readouterr().out.split())


def test_a_workload_with_no_blob_is_not_run_and_its_name_stays_text(
    doubling, run_validator, tmp_path
):
    (blob,) = doubling.folder.rglob("*.safetensors")
    doubling.workload("double", {"x": torch.ones(5, 4)}, name="five")
    blob.unlink()
    (workloads,) = doubling.folder.rglob("*.jsonl")
    workloads.write_text(workloads.read_text().replace('"three"', r'"\u001b[2Jthree"'))
    run = run_validator(doubling.folder, tmp_path / "out", "--device=cpu")
    assert [row["cause"] for row in run.rows] == ["missing_blob", None]
    assert run.solutions["times-two"]["status"] == "partial"
    assert r"missing_blob (\x1b[2Jthree)" in run.printed
