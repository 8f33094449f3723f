"""Finds the builds of a set of kernels that this CPU can run. Importing it does not import torch."""

from __future__ import annotations

import re
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from mtnlg.native.variants import FOR_TESTS, VARIANTS


@cache
def cpu_flags() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text() if info.exists() else "", re.MULTILINE)
    return frozenset(listed[1].split() if listed else [])


def missing_cpu_flags(variant: str) -> list[str]:
    return [flag for flag in (VARIANTS | FOR_TESTS)[variant].cpu_flags if flag not in cpu_flags()]


def library_path(folder: Path, variant: str) -> Path | None:
    paths = (folder / f"_kernels_{variant}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def usable_variants(folder: Path) -> list[str]:
    """The variants that were built and that this CPU can run, the fastest first."""
    return [name for name in VARIANTS if library_path(folder, name) and not missing_cpu_flags(name)]
