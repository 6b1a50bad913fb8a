"""One whole run of the validator."""

import contextlib
import functools
import importlib
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kernel_routes.errors import KernelRoutesError
from kernel_routes.validate.trace.documents import FolderError
from kernel_routes.validate.trace.environment import probe_hardware
from kernel_routes.validate.trace.folder import read_folder
from kernel_routes.validate.trace.report import RESULTS_FILE, SUMMARY_FILE, Report
from kernel_routes.validate.trace.runner import Runner, Settings
from kernel_routes.validate.trace.workers import Job, Worker, run_jobs, start_server

_SET_UP_SECONDS = 600


def _write_suite(folder: Path, device: str) -> Iterator[Path]:
    importlib.import_module("kernel_routes.validate.suite").write(folder, device)
    yield folder


def _in_worker(job: Job, log: Path, purpose: str) -> Any:
    worker = Worker(log)
    try:
        list(run_jobs({worker: job}, 1, _SET_UP_SECONDS))
    finally:
        worker.close()
    if worker.fault is not None:
        raise KernelRoutesError(f"Could not {purpose}: {worker.fault.message}")
    return worker.steps[0]


def _require_unused(output: Path, keep_suite: bool) -> None:
    if output.exists() and not output.is_dir():
        raise FolderError(f"{output} is not a folder. Give another --output.")
    if keep_suite and output.exists() and any(output.iterdir()):
        raise FolderError(f"{output} is not empty, so the suite cannot go there.")
    for name in (RESULTS_FILE, SUMMARY_FILE):
        if os.path.lexists(output / name):
            raise FolderError(f"{output / name} exists. Move it, or give another --output.")


def validate(
    folder: Path | None,
    *,
    output: Path | None,
    keep_suite: bool,
    definitions: Sequence[str],
    solutions: Sequence[str],
    device: str | None,
    jobs: int,
    repeats: int,
    timeout: float,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Validates the folder, or else the shipped suite, and returns the summary."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    output = output or Path("kernel-routes-results", stamp)
    _require_unused(output, keep_suite)
    start_server()
    contents = None if folder is None else read_folder(folder, definitions, solutions)
    with tempfile.TemporaryDirectory(prefix="kernel-routes-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        log = scratch / "set-up.log"
        hardware = _in_worker(functools.partial(probe_hardware, device), log, "query the device")
        if device not in (None, hardware["device"]):
            raise KernelRoutesError("torch sees no GPU here. Try --device cpu.")
        if contents is None:
            suite = output.absolute() if keep_suite else scratch / "suite"
            write = functools.partial(_write_suite, suite, hardware["device"])
            contents = read_folder(
                _in_worker(write, log, "write the suite"), definitions, solutions
            )
            progress("wrote the shipped suite")
        settings = Settings(hardware["device"], hardware["arch"], jobs, repeats, timeout)
        report = Report(output, contents, hardware)
        # Closed here, so that an error in writing still ends the workers.
        with contextlib.closing(Runner(settings, scratch, progress).run(contents)) as results:
            for result in results:
                report.add(result)
        return report.finish(folder, settings)
