"""Check every hook and definition against what is installed. Exits 1 if a hook is broken."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import sys

from kernel_routes import packages, selection, text
from kernel_routes.errors import ConfigError

_FRAMEWORKS = ("trl", "verl")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    engines = [engine for engine in selection.ENGINES if importlib.util.find_spec(engine)]
    frameworks = [name for name in _FRAMEWORKS if importlib.util.find_spec(name)]
    if not engines and not frameworks:
        raise ConfigError("Neither vLLM nor SGLang is installed. Run audit where the server runs.")
    from kernel_routes.tools.audit import audit, audit_framework

    with contextlib.redirect_stdout(sys.stderr):  # The engines log as they are imported.
        fits = {engine: list(audit(engine)) for engine in engines}
        fits |= {name: list(audit_framework(name)) for name in frameworks}
    broken = sum(fit.is_broken for found in fits.values() for fit in found)
    versions = {engine: packages.version(engine) or "of unknown version" for engine in fits}
    if arguments.json:
        results = [{"engine": e, **dataclasses.asdict(fit)} for e in fits for fit in fits[e]]
        print(json.dumps({"passed": not broken, "engines": versions, "results": results}, indent=2))
    else:
        for engine, found in fits.items():
            rows = [
                (
                    f"{fit.kind} {fit.name}",
                    (fit.target or "").partition(":")[2],
                    f"BROKEN: {fit.verdict}" if fit.is_broken else fit.verdict,
                    fit.detail,
                )
                for fit in found
            ]
            print(text.table([("", f"in {engine} {versions[engine]}", "verdict", ""), *rows]))
        print(f"Hooks that no longer fit: {broken}." if broken else "Every hook fits.")
    return 1 if broken else 0
