"""Reading and writing folders. No folder's code runs here."""

import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.validate.trace import layouts
from kernel_routes.validate.trace.documents import FolderError
from kernel_routes.validate.trace.folder import read_folder
from kernel_routes.validate.trace.workloads import load_inputs
from kernel_routes.validate.trace.writer import Random, TraceWriter

DEFINITION = "definitions/scale/double.json"
SOLUTION = "solutions/scale/double/times-two.json"
WORKLOADS = "workloads/scale/double.jsonl"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (DEFINITION, '"float32"', '"flaot32"', "inputs.x.dtype: 'flaot32' is not known here. Did"),
        (DEFINITION, '"value": 4', '"value": "4"', "axes.columns.value: expected a whole number"),
        (DEFINITION, '"rows",', '"row",', "inputs.x.shape[0]: 'row' is not known"),
        (DEFINITION, "def run", "def go", "reference: defines no function called run"),
        (DEFINITION, "def run", "de run", "reference: is not Python"),
        (DEFINITION, '"scale"', "'scale'", "not JSON at column 14"),
        (SOLUTION, '"double"', '"triple"', "definition: 'triple' is not known"),
        (SOLUTION, '"main.py"', '"../main.py"', "sources[0].path: leads out"),
        (SOLUTION, '"main.py"', '"/main.py"', "sources[0].path: leads out"),
        (SOLUTION, "main.py::run", "other.py::run", "spec.entry_point: other.py is not among"),
        (WORKLOADS, '"rows": 3', '"rows": 2', "workload.inputs.x: ./blob"),
        (WORKLOADS, '"rows": 3', '"tows": 3', "workload.inputs.x: needs the size of rows"),
        (WORKLOADS, '"./blob', '"../blob', "workload.inputs.x.path: ../blob"),
        (WORKLOADS, '"./blob', '"policy.json", "_": "', "workload.inputs.x.path: cannot read"),
        (WORKLOADS, '"inputs.x"', '"y"', "workload.inputs.x.tensor_key: 'y' is not known"),
        (WORKLOADS, '"type"', '"strides": [1], "type"', "workload.inputs.x.strides: expected 2"),
        ("policy.json", '"atol"', '"atoll"', "double.outputs.y.atoll: is not known here. Did"),
        ("policy.json", "0.001", "-1", "double.outputs.y.atol: expected a number from 0"),
        ("policy.json", '"atol"', '"exact": true, "atol"', "double.outputs.y.atol: integers and"),
        ("policy.json", '"atol"', '"atol": 1, "atol"', "double.outputs.y.atol: is given twice"),
        ("policy.json", '"atol"', '"ties": "any", "atol"', "double.outputs.y.ties: applies only"),
        ("policy.json", '"double"', '"doubel"', "doubel: is not known here"),
    ],
)
def test_a_malformed_file_is_named_with_line_and_field(doubling, file, old, new, message):
    path = doubling.folder / file
    text = "\n\n" + path.read_text()
    line = text[: text.index(old)].count("\n") + 1
    path.write_text(text.replace(old, new, 1))
    with pytest.raises(FolderError, match=re.escape(f"{path}:{line}: {message}")):
        read_folder(doubling.folder)


@pytest.mark.parametrize(
    "part", [DEFINITION, "solutions/scale", "workloads", "blob", "policy.json"]
)
def test_a_link_may_not_leave_the_folder(doubling, tmp_path, part):
    path = doubling.folder / part
    kept = path.rename(doubling.folder / "kept")
    path.symlink_to(kept)
    assert len(read_folder(doubling.folder).problems["double"].workloads) == 1
    path.unlink()
    path.symlink_to(kept.rename(tmp_path / "outside"))
    with pytest.raises(FolderError, match="leads out of"):
        read_folder(doubling.folder)


def test_a_git_lfs_pointer_is_named_as_one(doubling):
    (blob,) = doubling.folder.rglob("*.safetensors")
    blob.write_text("version https://git-lfs.github.com/spec/v1\n")
    (workload,) = read_folder(doubling.folder).problems["double"].workloads
    assert "git lfs pull" in workload.absent


def test_a_folder_with_no_solutions_gets_a_short_message(doubling):
    (doubling.folder / SOLUTION).unlink()
    with pytest.raises(FolderError, match=r"has no solutions/\*\.json\.$"):
        read_folder(doubling.folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(doubling, encoding):
    expected = read_folder(doubling.folder)
    for path in doubling.folder.rglob("*.json*"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_folder(doubling.folder) == expected


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[1:4, 2:6],
        lambda t: t.T[:3, :4],
        lambda t: t[2, :4].expand(5, 4),
        lambda t: t[3:3, :4],
    ],
    ids=["slice", "transposed", "broadcast", "empty"],
)
def test_a_tensor_keeps_its_values_and_layout(doubling, view):
    x = view(torch.randn(6, 8))
    TraceWriter(doubling.folder).workload("double", {"x": x})
    problem = read_folder(doubling.folder).problems["double"]
    workload = problem.workloads[-1]
    values = load_inputs(problem.definition, workload, "cpu")["x"]
    placed = layouts.place(values, workload.layouts["x"])
    assert torch.equal(placed, x)
    assert (placed.stride(), placed.storage_offset()) == (x.stride(), x.storage_offset())


def test_random_inputs_follow_their_seed_and_scale(doubling):
    for seed, scale in ((1, 1.0), (1, 0.5), (2, 1.0)):
        doubling.workload("double", {"x": Random((2, 4), scale, seed)})
    problem = read_folder(doubling.folder).problems["double"]
    one, halved, two = (
        load_inputs(problem.definition, w, "cpu")["x"] for w in problem.workloads[1:]
    )
    assert torch.equal(one / 2, halved)
    assert not torch.equal(one, two)


def test_the_writer_refuses_a_misfit_and_replaces_nothing(doubling):
    before = read_folder(doubling.folder)
    for inputs, message in (
        ({"x": torch.zeros(3, 5)}, "columns = 5, not 4"),
        ({"x": torch.zeros(3, 4).half()}, "is torch.float16"),
        ({"y": torch.zeros(3, 4)}, "its inputs are"),
        ({"x": torch.zeros(3, 4)}, "already has a workload called three"),
    ):
        with pytest.raises(FolderError, match=message):
            doubling.workload("double", inputs, name="three")
    with pytest.raises(FolderError, match="exists, with other content"):
        doubling.solution("times-two", definition="double", source="def run(x): ...")
    assert read_folder(doubling.folder) == before


def test_the_manuals_example_validates(tmp_path, monkeypatch, run_validator):
    manual = (Path(__file__).parents[2] / "docs" / "validate.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    run = run_validator("my-kernels", tmp_path / "out", "--device", "cpu")
    assert (run.status, run.solutions["packed"]["workloads_passed"]) == (0, 2)
