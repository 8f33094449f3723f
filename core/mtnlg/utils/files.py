"""Reading users' paths and JSON, finding the cache, and making a folder appear only when it is whole."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # Given bytes, json copes with a BOM and with UTF-16.
    except (ValueError, RecursionError) as error:
        raise MtnlgError(f"{path} is not valid JSON ({error}). Mend it, or copy it again.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise MtnlgError(f"{path} must hold a JSON object. Mend it, or copy it again.")
    return content


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded as a shell would: a name such as `~draft.txt`, which is nobody's home, stands as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises a RuntimeError)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mtnlg", name)


def staging_folder(destination: Path) -> Path:
    """Where `destination` is built: beside it, so that a rename can finish the job."""
    return destination.with_name(f".{destination.name}.partial")


def replaced_folder(destination: Path) -> Path:
    """Where an older `destination` waits while the new one takes its name."""
    return destination.with_name(f".{destination.name}.replaced")


def discard_unfinished(destination: Path) -> None:
    """Remove what a stopped writer left. If it stopped between `publish`'s renames, the older folder comes back."""
    if replaced_folder(destination).exists() and not destination.exists():
        replaced_folder(destination).rename(destination)
    for folder in (staging_folder(destination), replaced_folder(destination)):
        if folder.exists():
            shutil.rmtree(folder)


def publish(destination: Path) -> None:
    """Sync the staging folder and rename it into place. An older `destination` goes only after that."""
    staging, replaced = staging_folder(destination), replaced_folder(destination)
    for path in (*staging.rglob("*"), staging):
        _sync(path)
    if destination.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        destination.rename(replaced)
    staging.rename(destination)
    _sync(destination.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
