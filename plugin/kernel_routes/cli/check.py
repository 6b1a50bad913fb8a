"""Check every route's contract here, on CUDA if present. Exits 1 if one is broken."""

import argparse
import dataclasses
import json

from kernel_routes import envs, selection, text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub name or a folder: check its weights too"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    envs.validate()
    import torch

    from kernel_routes.cuda.device import arch_name
    from kernel_routes.validate.checkpoint import open_checkpoint

    checkpoint = None if arguments.model is None else open_checkpoint(arguments.model)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    arch = arch_name(device)
    findings = []
    skipped = {}
    for family, route in selection.families().items():
        if reason := selection.unsupported_reason(route, selection.Target(arch=arch)):
            skipped[family] = reason
            continue
        module = route.load("check")
        findings += [(family, finding) for finding in module.check(device)]
        if checkpoint is not None and hasattr(module, "check_checkpoint"):
            findings += [(family, found) for found in module.check_checkpoint(checkpoint, device)]

    passed = all(finding.passed for _, finding in findings)
    if arguments.json:
        results = [{"route": name, **dataclasses.asdict(finding)} for name, finding in findings]
        summary = {"passed": passed, "arch": arch, "model": arguments.model, "skipped": skipped}
        print(json.dumps({**summary, "results": results}, indent=2))
    else:
        rows = [(name, f.check, "ok" if f.passed else "BROKEN", f.detail) for name, f in findings]
        rows += [(name, "all", "not run", reason) for name, reason in skipped.items()]
        print(text.table([("route", f"check, on {arch}", "result", ""), *rows]))
    return 0 if passed else 1
