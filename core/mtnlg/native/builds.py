"""Finds the builds of a set of kernels that this CPU can run, and chooses one. Importing it does not import torch."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from mtnlg.native.variants import FOR_TESTS, VARIANTS

# The results of a few small kernel calls on a variant, with the same inputs each time.
Sample = Callable[[str], Sequence[Sequence[float]]]

_SAMPLE_TOLERANCE = 0.02  # Several times what rounding to bf16 costs.


class Choice(NamedTuple):
    variant: str | None  # None if the kernels were not built.
    warning: str | None = None


@cache
def _cpu_info() -> str:
    """The first processor's entry. Linux takes long to write those of a large machine."""
    try:
        with Path("/proc/cpuinfo").open() as info:
            return info.read(8192)
    except OSError:
        return ""


def cpu_flags() -> frozenset[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", _cpu_info(), re.MULTILINE)
    return frozenset(listed[1].split() if listed else [])


def has_fast_bf16_vectors() -> bool:
    """On a Xeon, vdpbf16ps does under half the work of an fp32 FMA in the same time. On Zen it does twice as much.

    This is a rule and not a timing, because a reply's bits depend on the variant: every start must choose alike.
    """
    return "avx512_bf16" in cpu_flags() and "GenuineIntel" not in _cpu_info()


def missing_cpu_flags(variant: str) -> list[str]:
    present = cpu_flags()
    return [flag for flag in (VARIANTS | FOR_TESTS)[variant].cpu_flags if flag not in present]


def library_path(folder: Path, variant: str) -> Path | None:
    paths = (folder / f"_kernels_{variant}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def usable_variants(folder: Path) -> list[str]:
    """The variants that were built and that this CPU can run, the fastest first."""
    names = [name for name in VARIANTS if library_path(folder, name) and not missing_cpu_flags(name)]
    if {"avx512bf16", "avx512"} <= set(names) and not has_fast_bf16_vectors():
        names.remove("avx512")
        names.insert(names.index("avx512bf16"), "avx512")
    return names


def amx_fault(folder: Path, variant: str, sample: Sample) -> str | None:
    """Why `variant` cannot be relied on, if it uses AMX. Otherwise this process may use the tiles from now on."""
    if not (VARIANTS | FOR_TESTS)[variant].uses_amx:
        return None
    permit = ctypes.CDLL(str(library_path(folder, variant))).amx_permit
    permit.restype = ctypes.c_bool
    if not permit():
        return "Linux refused the use of AMX, which needs version 5.16 and a sandbox that allows arch_prctl"
    other = next((name for name in usable_variants(folder) if not VARIANTS[name].uses_amx), None)
    for ours, theirs in zip(sample(variant), sample(other), strict=True) if other else []:
        if not math.dist(ours, theirs) <= _SAMPLE_TOLERANCE * math.hypot(*theirs):  # A NaN fails too.
            return f"their results differ from those of the {other} kernels on a test case"
    return None


def choose(folder: Path, sample: Sample) -> Choice:
    """The fastest usable variant that can be relied on."""
    first, second, *_ = *usable_variants(folder), None, None
    if first and (fault := amx_fault(folder, first, sample)):
        return Choice(second, f"The faster {first} kernels are not used: {fault}.")
    if first and "amx" in VARIANTS and not missing_cpu_flags("amx") and not library_path(folder, "amx"):
        return Choice(first, "The faster amx kernels were not built. Install binutils 2.36 or later, then mtnlg again.")
    return Choice(first)
