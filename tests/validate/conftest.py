import contextlib
import io
import json
from types import SimpleNamespace

import pytest

from kernel_routes.cli import main


def _validate(folder, output, *options):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        status = main(["validate", str(folder), "--output", str(output), *options])
    summary = json.loads((output / "summary.json").read_text())
    return SimpleNamespace(
        status=status,
        printed=printed.getvalue(),
        output=output,
        summary=summary,
        solutions={solution["solution"]: solution for solution in summary["solutions"]},
        rows=[json.loads(line) for line in (output / "results.jsonl").read_text().splitlines()],
    )


@pytest.fixture(scope="session")
def run_validator():
    """Runs the command on a folder, and returns all that it printed and wrote."""
    return _validate


@pytest.fixture
def doubling(tmp_path):
    """The writer of a folder with one definition, one workload and one right solution."""
    torch = pytest.importorskip("torch")
    from kernel_routes.validate.trace.writer import Argument, TraceWriter

    writer = TraceWriter(tmp_path / "folder")
    matrix = Argument(("rows", "columns"), torch.float32)
    writer.definition(
        "double",
        op_type="scale",
        axes={"rows": None, "columns": 4},
        inputs={"x": matrix},
        outputs={"y": matrix},
        reference="def run(x):\n    return x + x\n",
        policy={"outputs": {"y": {"atol": 0.001}}},
    )
    writer.solution("times-two", definition="double", source="def run(x):\n    return 2 * x\n")
    writer.workload("double", {"x": torch.arange(12.0).view(3, 4)}, name="three")
    return writer
