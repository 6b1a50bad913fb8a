"""The definitions that ship, from which `validate` makes its default Trace folder."""

from pathlib import Path

from kernel_routes.validate.suite.definitions import FAMILIES
from kernel_routes.validate.trace.writer import TraceWriter

__all__ = ["FAMILIES", "write"]


def write(folder: Path, device: str) -> None:
    """With tiny workloads for "cpu", and with real models' sizes for any other device."""
    writer = TraceWriter(folder)
    for family in FAMILIES:
        family.write_definition(writer)
        for name, inputs in family.workloads(device != "cpu"):
            family.write_workload(writer, inputs, name=f"{family.name}-{name}")
