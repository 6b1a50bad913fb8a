"""Ships csrc/ inside the package. Everything else is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self) -> None:
        # A module deleted from the checkout must not live on in a leftover build folder.
        package = Path(self.build_lib, "kernel_routes")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        if not self.editable_mode:
            shutil.copytree("csrc", package / "csrc")


setup(cmdclass={"build_py": BuildWithKernels})
