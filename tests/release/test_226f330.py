"""What a release stored still opens, and what it offered is still there. It wrote 226f330/."""

import importlib
import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import load_file

from kernel_routes import envs, ops, routes
from kernel_routes.tools.recording import recorder
from kernel_routes.validate.suite.definitions.linear import SMALL_BATCH
from kernel_routes.validate.suite.family import Solution
from kernel_routes.validate.suite.references import gdn
from support.tensors import assert_same_bits, gaussian

RELEASE = Path(__file__).with_name("226f330")
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
EXPECTED = load_file(RELEASE / "expected.safetensors")


def unpickle(name, device):
    return torch.load(RELEASE / f"{name}.pt", map_location=device, weights_only=False)


def test_every_public_name_takes_the_parameters_that_it_took():
    for path, parameters in INTERFACE["names"].items():
        module, name = path.split(":")
        found = getattr(importlib.import_module(module), name)
        if parameters is not None:
            now = list(inspect.signature(found).parameters.values())
            assert [p.name for p in now[: len(parameters)]] == parameters, path
            assert all(p.default is not p.empty for p in now[len(parameters) :]), path


def test_its_ops_routes_and_variables_remain():
    for name, schema in INTERFACE["ops"].items():
        assert str(getattr(torch.ops.kernel_routes, name).default._schema) == schema
    assert set(INTERFACE["routes"]) <= {route.name for route in routes.ROUTES}
    assert set(INTERFACE["variables"]) <= {variable.name for variable in envs.REGISTRY}


@pytest.mark.parametrize(
    ("name", "values"), [("packed_weight", "weight"), ("fp13_weight", "fp13_values")]
)
def test_a_pickled_weight_unpacks_multiplies_and_takes_an_update(name, values, device):
    stored, x, weight = unpickle(name, device), EXPECTED["x"].to(device), EXPECTED[values]
    assert_same_bits(ops.unpack(stored).cpu(), weight)
    assert_same_bits(*ops.aux_gemv(x, [stored, weight.to(device)], [x.dtype] * 2))
    if (name, device) == ("packed_weight", "cpu"):
        assert_same_bits(ops.packed_linear(x, stored), EXPECTED["packed_linear"])
    assert ops.repack(stored, -weight.to(device))
    assert_same_bits(ops.unpack(stored).cpu(), -weight)


def test_a_pickled_ffn_gives_its_bits():
    out = unpickle("deterministic_ffn", "cpu")(EXPECTED["x"][:, :16])
    assert_same_bits(out.detach(), EXPECTED["deterministic_ffn"])


def test_its_trace_folder_takes_new_recordings_and_validates(tmp_path, monkeypatch):
    folder = Path(shutil.copytree(RELEASE / "trace", tmp_path / "trace"))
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
