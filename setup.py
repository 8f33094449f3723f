"""Builds the CPU kernels, once for each instruction set. Without a compiler the install goes on without them."""

import copy
import os
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SHARED = Path("core/mtnlg/native")
# Each package with a kernels/ folder, and its own flags. The trainer's kernels run on torch's OpenMP threads.
PACKAGES = {Path("serving/mtnlg_serve/backends/cpu"): [], Path("training/mtnlg_train/layers"): ["-fopenmp"]}

_known = runpy.run_path(str(SHARED / "variants.py"))
# For developers and tests: MTNLG_VARIANTS="avx2 amx_emulated" builds just these, and fails if one does not compile.
REQUESTED = {name: (_known["VARIANTS"] | _known["FOR_TESTS"])[name] for name in os.getenv("MTNLG_VARIANTS", "").split()}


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
            ".".join([*package.parts[1:], f"_kernels_{name}"]),
            sources=sorted(map(str, package.glob("kernels/**/*.c"))),
            depends=sorted(map(str, [*package.glob("kernels/**/*.h"), *SHARED.glob("*.h")])),
            include_dirs=[str(package / "kernels")],
            extra_compile_args=[*variant.compiler_flags, *flags, "-g0"],
            extra_link_args=flags,
            libraries=["m", "pthread"],
            optional=not REQUESTED,
        )
        for package, flags in PACKAGES.items()
        for name, variant in (REQUESTED or _known["VARIANTS"]).items()
    ],
)
