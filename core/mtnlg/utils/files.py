"""File helpers: JSON, users' paths, the cache folder, and atomic writes of files and of folders."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from mtnlg.errors import MtnlgError
from mtnlg.utils.file_swap import commit_swap, sync
from mtnlg.utils.os_errors import naming
from mtnlg.utils.text_files import read_text

KEEP_OTHERS = ".keep-others"


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """`text` is all of `path`, or its part from `first_line` on."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise MtnlgError(f"{where}: not valid JSON ({error.msg}). Mend it, or copy it again.") from error
    except (ValueError, RecursionError) as error:
        raise MtnlgError(f"{path}, line {first_line}: the JSON is too deep, or a number too long. Mend it.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise MtnlgError(f"{path} must hold a JSON object. Mend it, or copy it again.")
    return content


def read_optional_object(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does: a name such as `~draft.txt`, which names no user, is left alone."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises a RuntimeError)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mtnlg", name)


@contextmanager
def atomic_write(path: Path, locked: bool = False) -> Iterator[BinaryIO]:
    """A file that is synced and renamed to `path` when the block ends, or deleted if the block raises.

    Several processes may write the same path at once. A caller that holds a lock says `locked`: the temporary file
    is then always NAME.partial, so the next write cleans up after a killed one.
    """
    partial = path.with_name(f"{path.name}.partial" if locked else f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def staging_folder(destination: Path) -> Path:
    """Where `destination` is built: beside it, so that one rename publishes it."""
    return destination.with_name(f".{destination.name}.partial")


def replaced_folder(destination: Path) -> Path:
    """Where an older `destination` is kept until the new one is in place."""
    return destination.with_name(f".{destination.name}.replaced")


def discard_unfinished(destination: Path) -> None:
    """Remove what a stopped writer left. If it stopped between `publish`'s renames, the older folder comes back."""
    if replaced_folder(destination).exists() and not destination.exists():
        replaced_folder(destination).rename(destination)
    for folder in (staging_folder(destination), replaced_folder(destination)):
        if folder.exists():
            shutil.rmtree(folder)


def publish(destination: Path) -> None:
    """Sync the staging folder and put it in place.

    An older `destination` is deleted afterwards, unless the staging folder holds a KEEP_OTHERS file: then it loses
    only the files that were named to `begin_swap`, if any.
    """
    staging, replaced = staging_folder(destination), replaced_folder(destination)
    if keep_others := (staging / KEEP_OTHERS).exists():
        (staging / KEEP_OTHERS).unlink()
    sync(*staging.rglob("*"), staging)
    if older := destination.exists() and any(destination.iterdir()):
        if keep_others:
            return commit_swap(destination, staging)
        shutil.rmtree(replaced, ignore_errors=True)
        destination.rename(replaced)
    staging.rename(destination)
    sync(destination.parent)
    if older:
        shutil.rmtree(replaced, ignore_errors=True)
