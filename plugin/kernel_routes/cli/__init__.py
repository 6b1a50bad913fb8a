"""The kernel-routes command. Each subcommand imports torch only once it runs."""

import argparse
import sys
from collections.abc import Sequence

from kernel_routes import __version__, text
from kernel_routes.cli import audit, bench, check, compare, compile, explain, validate
from kernel_routes.errors import KernelRoutesError

_COMMANDS = {
    "explain": explain,
    "compile": compile,
    "check": check,
    "bench": bench,
    "validate": validate,
    "audit": audit,
    "compare": compare,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kernel-routes", description="Fast paths for stock vLLM and SGLang."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
    except (KernelRoutesError, OSError) as error:
        lines = map(text.printable, f"kernel-routes: {error}".split("\n"))
        print(*lines, sep="\n", file=sys.stderr)
        return 2
    except MemoryError:  # Python's own exit status, 1, would read as a verdict.
        print("kernel-routes: out of memory.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
