"""Fill the kernel cache with all that a server of this model would compile. Needs no GPU."""

import argparse
import functools
import os
from concurrent.futures import ThreadPoolExecutor

from kernel_routes import envs, text
from kernel_routes.cli import target
from kernel_routes.cuda import cache, compiler
from kernel_routes.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder: only its config")
    target.configure(parser)


def _build(spec: compiler.KernelSpec, arch: int) -> None:
    compiler.cached_cubin(spec, arch)
    if cache.read(compiler.cache_key(spec, arch)) is None:  # A server would only compile again.
        raise ConfigError(f"Cannot write to {envs.CACHE_DIR.get()}. See {envs.CACHE_DIR.name}.")


def run(arguments: argparse.Namespace) -> int:
    request = target.Request(arguments)
    if request.card is None:
        raise ConfigError("The CPU has no kernels to compile. Name a GPU, as in --gpu h100.")
    folder = envs.CACHE_DIR.get(request.environment)
    if folder is None:
        raise ConfigError(f"{envs.CACHE_DIR.name} is off, so there is no cache to fill.")
    from tqdm import tqdm

    from kernel_routes.tools import estimate

    arch = request.card.arch
    with envs.applied(request.environment), ThreadPoolExecutor(os.cpu_count()) as threads:
        deployment = request.plan()
        for warning in (*request.warnings, *deployment.notes):
            print(f"warning: {text.printable(warning)}")
        specs = estimate.kernels(deployment)
        if not specs:
            print("No route serves this model there, so nothing is compiled. `explain` says why.")
            return 0
        missing = [spec for spec in specs if cache.read(compiler.cache_key(spec, arch)) is None]
        built = threads.map(functools.partial(_build, arch=arch), missing)
        list(tqdm(built, total=len(missing), unit="kernel", leave=False, disable=None))
    version = ".".join(map(str, compiler.nvrtc_version()))
    print(
        f"{len(specs)} kernels for sm_{arch} are in {text.printable(str(folder))}; "
        f"{len(missing)} of them are new. They serve a server that has NVRTC {version}."
    )
    return 0
