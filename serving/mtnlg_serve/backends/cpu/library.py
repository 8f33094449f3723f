"""Finds the build of the kernels that suits this CPU. Importing it does not import torch."""

from __future__ import annotations

from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.native import builds
from mtnlg.native.builds import missing_cpu_flags
from mtnlg.native.variants import FOR_TESTS, VARIANTS

FOLDER = Path(__file__).parent


def library_path(variant: str) -> Path | None:
    return builds.library_path(FOLDER, variant)


def usable_variants() -> list[str]:
    return builds.usable_variants(FOLDER)


def choose_variant(requested: str | None) -> str | None:
    """`requested`, or by default the fastest usable variant; None if the kernels were not built."""
    if requested is None:
        return next(iter(usable_variants()), None)
    if requested not in VARIANTS and not (requested in FOR_TESTS and library_path(requested)):
        raise MtnlgError(f"There are no kernels called {requested!r}. Choose from: {', '.join(VARIANTS)}.")
    if missing := missing_cpu_flags(requested):
        usable = ", ".join(name for name in VARIANTS if not missing_cpu_flags(name))
        raise MtnlgError(f"The {requested} kernels need {', '.join(missing)}, which this CPU lacks. Use: {usable}.")
    if library_path(requested) is None:
        raise MtnlgError(f"The {requested} kernels were not built. Install gcc, then install mtnlg again.")
    return requested
