"""Where a run folder keeps its checkpoints."""

from __future__ import annotations

import re
from pathlib import Path

from mtnlg.checkpoint.manifest import MANIFEST

CHECKPOINTS = "checkpoints"


def step_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08d}"


def saved_steps(run: Path) -> dict[int, Path]:
    """A run's whole checkpoints, oldest first."""
    found = {
        int(match[1]): manifest.parent
        for manifest in (run / CHECKPOINTS).glob(f"step-*/{MANIFEST}")
        if (match := re.fullmatch(r"step-([0-9]+)", manifest.parent.name))
    }
    return dict(sorted(found.items()))
