"""Finds and prunes the checkpoints of a run folder."""

from __future__ import annotations

import fcntl
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from mtnlg.checkpoint.manifest import MANIFEST
from mtnlg.utils.files import staging_folder

CHECKPOINTS = "checkpoints"


def step_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08d}"


def step_folders(run: Path) -> dict[int, Path]:
    """By step, oldest first, with or without a manifest. A save never leaves a step without one, but a copy can."""
    numbered = ((folder.name.removeprefix("step-"), folder) for folder in (run / CHECKPOINTS).glob("step-*"))
    return dict(sorted((int(number), folder) for number, folder in numbered if number.isdecimal()))


def saved_steps(run: Path) -> dict[int, Path]:
    """A run's complete checkpoints, oldest first. Unlike `exists`, `glob` skips a folder that may not be read."""
    return {step: folder for step, folder in step_folders(run).items() if any(folder.glob(MANIFEST))}


def newest_checkpoint(run: Path) -> Path | None:
    return next(reversed(saved_steps(run).values()), None)


@contextmanager
def in_use(checkpoint: Path) -> Iterator[None]:
    """Keep `keep_newest` from deleting a checkpoint. It has no effect on one that has gone, or without file locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context((checkpoint / MANIFEST).open("rb")), fcntl.LOCK_SH)
        yield


def keep_newest(run: Path, count: int) -> None:
    """Delete the older checkpoints. Each is renamed first, so that a kill leaves no half-deleted checkpoint."""
    for step, folder in list(saved_steps(run).items())[:-count]:
        # A link, or a checkpoint made read-only, is one that the user means to keep.
        if folder == step_folder(run, step) and not folder.is_symlink() and folder.stat().st_mode & stat.S_IWUSR:
            with (folder / MANIFEST).open("r+b") as manifest:  # NFS grants this lock only to a writer.
                if try_lock(manifest) is False:
                    continue
                folder.rename(staging_folder(folder))
            shutil.rmtree(staging_folder(folder))


def try_lock(file: IO[bytes]) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
