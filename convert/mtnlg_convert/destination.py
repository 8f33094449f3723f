"""Guards DEST: what may be replaced, who may write it, and what is left when a conversion stops early."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.filesize import decimal

from mtnlg.checkpoint.manifest import MANIFEST
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import CONFIG
from mtnlg.huggingface.index import has_weights
from mtnlg.huggingface.pooling import POOLING
from mtnlg.loader import RELEASE, TRACKER
from mtnlg.onnx.manifest import PIECES
from mtnlg.onnx.trt_engine_cache import ENGINES
from mtnlg.utils.files import discard_unfinished, replaced_folder, staging_folder

_WRITE_LESS = "Free some space, use another disk, or write less with --weights-only or --dtype bf16."


def check_safe_to_replace(destination: Path, source: Path) -> None:
    """Refuse a `destination` whose replacement would remove the source or the working directory."""
    needed = [path.resolve() for path in (source, *source.iterdir()) if path == source or path.is_file()]
    if any(path.is_relative_to(destination) for path in needed):
        raise MtnlgError(f"{destination} holds the model that is being converted. Name another DEST.")
    if Path.cwd().is_relative_to(destination) or destination.is_mount():
        raise MtnlgError(
            f"{destination} holds the working folder or is a mount point, so it cannot be replaced in one step. "
            f"Name a new folder, such as {destination / 'model'}."
        )
    if any(map(source.is_relative_to, (staging_folder(destination), replaced_folder(destination)))):
        raise MtnlgError(f"{source} lies where {destination} is built. Move it, or name another DEST.")


def check_space(destination: Path, size: int) -> None:
    free = shutil.disk_usage(destination.parent).free
    if size > free:
        raise MtnlgError(f"{destination} needs {decimal(size)}, and its disk has {decimal(free)} free. {_WRITE_LESS}")


@contextmanager
def claim_destination(destination: Path, overwrite: bool) -> Iterator[None]:
    """Lock `destination` and make a fresh staging folder. Whatever has not been published by the end is removed."""
    new_parents = [folder for folder in destination.parents if not folder.exists()]
    try:
        _make_parent(destination)
        with _locked(destination):
            try:
                discard_unfinished(destination)
                _check_replaceable(destination, overwrite)
                staging_folder(destination).mkdir()
                yield
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise MtnlgError(f"{destination} was not written: {error.strerror}. {_WRITE_LESS}") from error
            finally:
                discard_unfinished(destination)
    finally:
        for folder in new_parents:
            with suppress(OSError):  # Not empty: the conversion succeeded.
                folder.rmdir()


def _make_parent(destination: Path) -> None:
    if file := next((path for path in destination.parents if path.is_file()), None):
        raise MtnlgError(f"{destination} cannot be made, because {file} is a file. Name another DEST.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MtnlgError(f"{destination} cannot be made ({error.strerror}). Name another DEST.") from error
    if not os.access(destination.parent, os.W_OK):
        raise MtnlgError(f"{destination.parent} cannot be written to. Change its permissions, or name another DEST.")


@contextmanager
def _locked(destination: Path) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so a killed run blocks nobody."""
    path = destination.with_name(f".{destination.name}.lock")
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # The last holder may have just removed it.
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            raise MtnlgError(f"another conversion is writing {destination}. Wait for it, or name another DEST.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _check_replaceable(destination: Path, overwrite: bool) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise MtnlgError(f"{destination} is a file. Name a folder as DEST.")
    if not _is_empty_or_model(destination):
        raise MtnlgError(
            f"{destination} already exists and is not just a model, so even --overwrite leaves it alone. "
            "Name another DEST."
        )
    if not overwrite:
        raise MtnlgError(f"{destination} already exists. Name another DEST, or pass --overwrite.")


def _is_empty_or_model(folder: Path) -> bool:
    """Many projects have a config.json or a manifest.json, so the weights must be there too."""
    paths = list(folder.iterdir())
    names = {path.name for path in paths}
    checkpoint = MANIFEST in names and any(path.match("pp*-tp*.safetensors") for path in paths)
    huggingface = CONFIG in names and has_weights(folder)
    megatron = TRACKER in names and RELEASE in names  # Never a training run, whose steps are other subfolders.
    own = {ENGINES: PIECES in names, Path(POOLING).parent.name: huggingface, RELEASE: megatron}
    subfolders = [path for path in paths if path.is_dir() and not own.get(path.name)]
    return not paths or ((checkpoint or huggingface or megatron) and not subfolders)
