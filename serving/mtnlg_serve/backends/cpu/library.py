"""Finds the build of the kernels that suits this CPU. Importing it does not import torch."""

from __future__ import annotations

from functools import cache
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


@cache
def _sample(variant: str) -> list[list[float]]:
    from mtnlg_serve.backends.cpu.trial import results_of

    path = library_path(variant)
    assert path
    return results_of(path)


def choose_variant(requested: str | None) -> str | None:
    """`requested`, or by default the fastest usable variant; None if the kernels were not built."""
    if requested is None:
        return builds.choose(FOLDER, _sample).variant
    if requested not in VARIANTS and not (requested in FOR_TESTS and library_path(requested)):
        raise MtnlgError(f"There are no kernels called {requested!r}. Choose from: {', '.join(VARIANTS)}.")
    if missing := missing_cpu_flags(requested):
        usable = ", ".join(name for name in VARIANTS if not missing_cpu_flags(name))
        raise MtnlgError(f"The {requested} kernels need {', '.join(missing)}, which this CPU lacks. Use: {usable}.")
    if library_path(requested) is None:
        raise MtnlgError(f"The {requested} kernels were not built. Install gcc, then install mtnlg again.")
    if fault := builds.amx_fault(FOLDER, requested, _sample):
        raise MtnlgError(f"The {requested} kernels cannot be used: {fault}. Leave out --kernels.")
    return requested


def variant_warning(requested: str | None) -> str | None:
    """Why the default is not the fastest variant that this CPU has the instructions for."""
    return None if requested else builds.choose(FOLDER, _sample).warning
