"""Turns a kernel's source into a cubin. Needs NVRTC, but no GPU, driver or toolkit."""

import functools
import hashlib
from dataclasses import dataclass

from kernel_routes.cuda import bindings, cache
from kernel_routes.cuda.bindings import checked
from kernel_routes.errors import RouteError
from kernel_routes.packages import KERNEL_DIR


@dataclass(frozen=True)
class KernelSpec:
    """The kernel `name` in the file `name`.cu under csrc/, with one choice of its macros."""

    name: str
    macros: tuple[tuple[str, int], ...]
    threads: int
    shared_bytes: int
    arch_specific: bool = False  # It uses instructions that later architectures lack.
    reader: str = ""  # What the kernel gets as reader.cuh: a stored format's reader.


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str  # Includes the assembler's count of registers and spills.


@functools.cache
def sources() -> dict[str, bytes]:
    """Every file under csrc/, by its bare name, so that an include needs no folder."""
    return {path.name: path.read_bytes() for path in sorted(KERNEL_DIR.rglob("*.cu*"))}


def sources_of(spec: KernelSpec) -> dict[str, bytes]:
    return sources() | {"reader.cuh": spec.reader.encode()}


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = bindings.load("nvrtc").nvrtcVersion()
    except RouteError:
        raise
    except RuntimeError as error:
        raise RouteError(
            f"NVRTC could not be loaded ({error}). Install nvidia-cuda-nvrtc for CUDA 13, "
            "or nvidia-cuda-nvrtc-cu12 for CUDA 12."
        ) from error
    return major, minor


def require_support(arch: int) -> None:
    major, minor = nvrtc_version()
    if arch < 75 and major >= 13:
        raise RouteError(
            f"CUDA {major}.{minor} cannot compile for sm_{arch}, such as a V100. Install a CUDA 12 "
            "build of torch that supports it (cu126), and beside it: "
            "pip install 'cuda-bindings==12.*' nvidia-cuda-nvrtc-cu12"
        )
    if arch not in checked(bindings.load("nvrtc").nvrtcGetSupportedArchs()):
        package = "nvidia-cuda-nvrtc" + ("-cu12" if major == 12 else "")
        raise RouteError(
            f"NVRTC {major}.{minor} cannot compile for sm_{arch}. Install a build of torch for a "
            f"CUDA release that supports this GPU, or a newer NVRTC: pip install -U {package}"
        )


def _options(spec: KernelSpec, arch: int) -> list[str]:
    macros = (*spec.macros, ("SHARED_BYTES", spec.shared_bytes))
    return [
        f"--gpu-architecture=sm_{arch}{'a' if spec.arch_specific else ''}",
        "--std=c++17",
        "--fmad=false",  # A fused multiply-add would round differently from the stated order.
        "--ptxas-options=-v",
        *(f"-D{name}={int(value)}" for name, value in macros),
    ]


def compile_kernel(spec: KernelSpec, arch: int) -> Compiled:
    require_support(arch)
    version = nvrtc_version()
    nvrtc = bindings.load("nvrtc")
    files = sources_of(spec)
    main = f"{spec.name}.cu"
    names = [name.encode() for name in files]
    program = checked(
        nvrtc.nvrtcCreateProgram(files[main], main.encode(), len(files), [*files.values()], names)
    )
    try:
        options = [option.encode() for option in _options(spec, arch)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RouteError(f"NVRTC {version} could not compile {main} for sm_{arch}:\n{text}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(bytes(cubin), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_key(spec: KernelSpec, arch: int) -> str:
    identity = repr((sources_of(spec), _options(spec, arch), nvrtc_version()))
    return f"{spec.name}-sm_{arch}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def cached_cubin(spec: KernelSpec, arch: int) -> bytes:
    key = cache_key(spec, arch)
    cubin = cache.read(key)
    if cubin is None:
        cubin = compile_kernel(spec, arch).cubin
        cache.write(key, cubin)
    return cubin
