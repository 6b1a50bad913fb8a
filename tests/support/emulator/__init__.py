"""Runs the kernels' own source on the CPU, so that indexing is tested where there is no GPU.

It says nothing of the GPU's bits or speed.
"""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from kernel_routes.cuda.compiler import sources_of

HERE = Path(__file__).parent
MAIN = """
#include "device.h"
#include "{name}.cu"
extern "C" void launch(unsigned blocks_x, unsigned blocks_y, const Arguments* arguments) {{
  gridDim = {{blocks_x, blocks_y}};
  emulator::body = [=] {{ {name}(*arguments); }};
  for (blockIdx.y = 0; blockIdx.y < blocks_y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < blocks_x; ++blockIdx.x)
      emulator::run_block({threads}, SHARED_BYTES);
}}
"""
FLAGS = "-std=c++20 -O1 -shared -fPIC -fno-gnu-unique -fno-strict-aliasing -ffp-contract=off"
FLAGS += " -U_FORTIFY_SOURCE"  # It refuses jumps between stacks.


@functools.cache
def _precompiled_header():
    """A folder with device.h, whose standard headers would take half of each kernel's build."""
    folder = tempfile.TemporaryDirectory()
    shutil.copy(HERE / "device.h", folder.name)
    command = ["g++", *FLAGS.split(), "-w", "-x", "c++-header", "-c", "device.h"]
    subprocess.run(command, cwd=folder.name, check=True)
    return folder


class EmulatedKernel:
    def __init__(self, spec):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file, text in sources_of(spec).items():
                (folder / file).write_bytes(text)
            shutil.copy(HERE / "ptx.cuh", folder)
            (folder / "main.cpp").write_text(MAIN.format(name=spec.name, threads=spec.threads))
            macros = [f"-D{key}={int(value)}" for key, value in spec.macros]
            macros.append(f"-DSHARED_BYTES={spec.shared_bytes}")
            flags = [*FLAGS.split(), f"-I{_precompiled_header().name}", *macros]
            command = ["g++", *flags, "main.cpp", "-o", "kernel.so"]
            subprocess.run(command, cwd=folder, check=True)
            self.library = ctypes.CDLL(str(folder / "kernel.so"))

    def launch(self, grid, arguments):
        self.library.launch(*grid, ctypes.byref(arguments))


@functools.cache
def load_kernel(spec, device_index):
    return EmulatedKernel(spec)
