"""Builds the CPU kernels, once for each instruction set. Without a compiler the install goes on without them."""

import copy
import os
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BACKEND = Path("serving/mtnlg_serve/backends/cpu")


class BuildVariants(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, extension: Extension) -> None:
        # The variants share their sources, so each needs its own folder of object files.
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": BuildVariants},
    ext_modules=[
        Extension(
            f"mtnlg_serve.backends.cpu._kernels_{name}",
            sources=sorted(map(str, BACKEND.glob("kernels/*.c"))),
            depends=sorted(map(str, BACKEND.glob("kernels/*.h"))),
            extra_compile_args=[*variant.compiler_flags, "-g0"],
            libraries=["m", "pthread"],
            optional=True,
        )
        for name, variant in runpy.run_path(str(BACKEND / "variants.py"))["VARIANTS"].items()
    ],
)
