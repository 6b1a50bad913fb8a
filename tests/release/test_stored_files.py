"""Files that earlier releases stored still open. Each folder was written by that commit."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import load_file

from kernel_routes import ops
from kernel_routes.tools.recording import recorder
from kernel_routes.validate.suite.definitions.linear import SMALL_BATCH
from kernel_routes.validate.suite.family import Solution
from kernel_routes.validate.suite.references import gdn
from support.tensors import assert_same_bits, gaussian

HERE = Path(__file__).parent
RELEASES = ["226f330", "405ffd5"]
# The release, its pickle, and the name of the values that the pickle holds.
MATRICES = [
    ("226f330", "packed_weight", "weight"),
    ("226f330", "fp13_weight", "fp13_values"),
    ("405ffd5", "packed_weight", "weight"),
    ("405ffd5", "fp13_weight", "fp13_values"),
    ("405ffd5", "kept_original", "weight"),
    ("405ffd5", "overflowed_original", "wide_range"),  # Only its unpacked weight is current.
    ("405ffd5", "grown_patches", "wide_range"),
]


def expected(release, name, device="cpu"):
    return load_file(HERE / release / "expected.safetensors")[name].to(device)


def load_weight(release, name, device):
    return torch.load(HERE / release / f"{name}.pt", map_location=device)


@pytest.mark.parametrize(("release", "name", "values"), MATRICES)
def test_a_pickled_weight_unpacks_multiplies_and_takes_an_update(release, name, values, device):
    stored = load_weight(release, name, device)
    x, weight = expected(release, "x", device), expected(release, values, device)
    if name.endswith("_original"):
        assert_same_bits(stored.original, weight)
    assert_same_bits(ops.unpack(stored), weight)
    assert_same_bits(*ops.aux_gemv(x, [stored, weight], [x.dtype] * 2))

    assert ops.repack(stored, -weight) == (name != "overflowed_original")
    assert_same_bits(ops.unpack(stored), -weight)


def test_a_pickled_stack_unpacks_and_takes_an_update(device):
    stored = load_weight("405ffd5", "packed_stack", device)
    stack = expected("405ffd5", "stack", device)
    assert_same_bits(ops.unpack(stored), stack)
    assert ops.repack(stored, -stack)
    assert_same_bits(ops.unpack(stored), -stack)


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_weight_and_ffn_give_the_bits_that_they_gave(release):
    x = expected(release, "x")
    packed = load_weight(release, "packed_weight", "cpu")
    assert_same_bits(ops.packed_linear(x, packed), expected(release, "packed_linear"))
    ffn = torch.load(HERE / release / "deterministic_ffn.pt", weights_only=False)
    assert_same_bits(ffn(x[:, :16]).detach(), expected(release, "deterministic_ffn"))


@pytest.mark.parametrize("release", RELEASES)
def test_a_trace_folder_takes_new_recordings_and_validates(release, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(HERE / release / "trace", tmp_path / "trace"))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    # As if a later release had edited the description and every solution.
    edited = [Solution(solution.name, gdn.decode) for solution in SMALL_BATCH.solutions]
    family = replace(SMALL_BATCH, description="Reworded.", solutions=tuple(edited))
    monkeypatch.setenv("KERNEL_ROUTES_RECORD", str(folder))
    hook = recorder.hook("any:f", (), lambda c: (family, (c["x"], c["weight"], None)))
    hook.wrapper(ops.plain_linear, gaussian(2, 64), gaussian(16, 64, seed=1))
    assert all(path.read_bytes().startswith(content) for path, content in before.items())
    assert len((folder / "workloads/gemm/linear_small_batch.jsonl").read_text().splitlines()) == 2

    command = [sys.executable, "-m", "kernel_routes", "validate", folder, "--device=cpu", "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    solutions = json.loads(result.stdout)["solutions"]
    passed = {s["solution"].partition("-")[0] for s in solutions if s["status"] == "passed"}
    assert passed == {path.stem for path in folder.glob("definitions/*/*.json")}
