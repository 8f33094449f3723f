"""Finds the build of the kernels that suits this CPU. Importing it does not import torch."""

from __future__ import annotations

import re
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg_serve.backends.cpu.variants import VARIANTS

FOLDER = Path(__file__).parent


def library_path(variant: str) -> Path | None:
    paths = (FOLDER / f"_kernels_{variant}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def missing_cpu_flags(variant: str) -> list[str]:
    info = Path("/proc/cpuinfo")
    listed = re.search(r"^flags\s*:(.*)", info.read_text() if info.exists() else "", re.MULTILINE)
    present = listed[1].split() if listed else []
    return [flag for flag in VARIANTS[variant].cpu_flags if flag not in present]


def usable_variants() -> list[str]:
    """The variants that were built and that this CPU can run, the fastest first."""
    return [name for name in VARIANTS if library_path(name) and not missing_cpu_flags(name)]


def choose_variant(requested: str | None) -> str | None:
    """`requested`, or by default the fastest usable variant; None if the kernels were not built."""
    if requested is None:
        return next(iter(usable_variants()), None)
    if requested not in VARIANTS:
        raise MtnlgError(f"There are no kernels called {requested!r}. Choose from: {', '.join(VARIANTS)}.")
    if missing := missing_cpu_flags(requested):
        usable = ", ".join(name for name in VARIANTS if not missing_cpu_flags(name))
        raise MtnlgError(f"The {requested} kernels need {', '.join(missing)}, which this CPU lacks. Use: {usable}.")
    if library_path(requested) is None:
        raise MtnlgError(f"The {requested} kernels were not built. Install gcc, then install mtnlg again.")
    return requested
