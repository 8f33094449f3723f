"""Recognizes the folders of Megatron-LM and Megatron-DeepSpeed, which only `mtnlg-convert` reads."""

from __future__ import annotations

from pathlib import Path

from mtnlg.checkpoint.manifest import MANIFEST
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.index import has_weights

TRACKER, DEEPSPEED_TRACKER, RELEASE = "latest_checkpointed_iteration.txt", "latest", "release"

_STEP_FILES = ("mp_rank_*", "*model_states.pt", "*.distcp", "common.pt")


def megatron_step(folder: Path) -> Path | None:
    """The folder of one saved step: `folder` itself, or the one that it names as the newest."""
    if not folder.is_dir() or (folder / MANIFEST).is_file() or has_weights(folder):
        return None
    if _is_step(folder):
        return folder
    # Megatron-DeepSpeed writes both trackers, and only this one names its folder.
    if tracker := next((folder / x for x in (DEEPSPEED_TRACKER, TRACKER) if (folder / x).is_file()), None):
        name = tracker.read_text(encoding="utf-8-sig", errors="replace").strip()
        names = [f"iter_{int(name):07d}", f"global_step{name}"] if name.isdecimal() and len(name) < 20 else [name]
        if step := next((path for path in folder.iterdir() if path.name in names and _is_step(path)), None):
            return step
    steps = sorted(
        path for pattern in ("iter_*", "global_step*", RELEASE) for path in folder.glob(pattern) if _is_step(path)
    )
    if tracker and (steps or tracker.name == TRACKER):
        fix = f"Name a step's folder, such as {steps[-1]}." if steps else "Copy the checkpoint again."
        raise MtnlgError(f"{tracker} says {name[:40]!r}, and no such step is saved beside it. {fix}")
    if len(steps) > 1:
        raise MtnlgError(f"{folder} has no {TRACKER} to choose a step. Name a step's folder, such as {steps[-1]}.")
    return steps[0] if steps else None


def _is_step(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _STEP_FILES)
