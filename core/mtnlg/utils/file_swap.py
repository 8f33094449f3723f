"""Replaces some of a folder's files with others in one atomic step, and never touches the rest.

Each affected name first becomes a symlink through `.mtnlg-swap/current`, which points at hard links to the old files.
One rename then points `current` at the new files, and each symlink gives way to the file that it leads to. At every
moment, the names lead to all of the old files or to all of the new ones.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mtnlg.errors import MtnlgError

SWAP = ".mtnlg-swap"


def begin_swap(folder: Path, old_files: Iterable[Path]) -> None:
    """Name the files that `commit_swap` removes or replaces. Raises OSError where links cannot be made."""
    swap = folder / SWAP
    (swap / "old").mkdir(parents=True)
    (swap / "current").symlink_to("old")
    for path in old_files:
        kept = swap / "old" / path.relative_to(folder)
        kept.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # A relative target would mean another file from there.
            kept.symlink_to(path.resolve())
        else:
            kept.hardlink_to(path)


def commit_swap(folder: Path, new_files: Path) -> None:
    """Move the contents of `new_files` into `folder`, in place of the old files."""
    if not (swap := folder / SWAP).is_dir():
        begin_swap(folder, [])
    old, new = _file_names(swap / "old"), _file_names(new_files)
    for name in sorted(new - old):
        parents = (folder / parent for parent in name.parents[:-1])
        taken = [path for path in parents if path.is_symlink() or path.is_file()]
        if taken or os.path.lexists(folder / name):
            raise MtnlgError(f"{(*taken, folder / name)[0]} would be overwritten, and is not the model's. Move it.")
    new_files.rename(swap / "new")
    sync(swap, *(path for path in swap.rglob("*") if path.is_dir()), folder)
    for name in old | new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _put_link(swap, folder / name, _link_target(name))
    sync(*_parents(folder, old | new))
    _put_link(swap, swap / "current", Path("new"))
    sync(swap)
    settle_swap(folder)


def settle_swap(folder: Path) -> None:
    """End a swap, however far it came: finish it if it was committed, and otherwise undo it."""
    swap = folder / SWAP
    if not swap.is_dir():
        return
    names = _file_names(swap / "old") | _file_names(swap / "new")
    linked = {x for x in names if (folder / x).is_symlink() and (folder / x).readlink() == _link_target(x)}
    for name in linked:
        if os.path.lexists(current := swap / "current" / name):
            current.replace(folder / name)
        else:
            (folder / name).unlink()
    sync(*_parents(folder, linked))
    for parent in sorted(_parents(folder, names) - {folder}, reverse=True):
        with suppress(OSError):  # It still holds something.
            parent.rmdir()
    shutil.rmtree(swap)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _file_names(root: Path) -> set[Path]:
    return {path.relative_to(root) for path in root.rglob("*") if not path.is_dir()}


def _parents(folder: Path, names: set[Path]) -> set[Path]:
    return {folder / parent for name in names for parent in name.parents}


def _link_target(name: Path) -> Path:
    """Relative, so that the folder can be moved or copied in the middle of a swap."""
    return Path(*[".."] * (len(name.parts) - 1), SWAP, "current", name)


def _put_link(swap: Path, path: Path, target: Path) -> None:
    (swap / "link").symlink_to(target)
    (swap / "link").replace(path)
