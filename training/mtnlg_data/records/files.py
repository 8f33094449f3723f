"""Finds the files that a path names, and opens them as text."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mtnlg.errors import MtnlgError
from mtnlg.utils import text_files
from mtnlg.utils.files import user_path
from mtnlg.utils.text_files import NOT_UTF8, NUL_BYTE, find_surrogate
from mtnlg_data.records.splits import Split, of_split, without_descriptions

CHUNK_CHARACTERS = 1 << 16
PARQUET_START, WARC_START = b"PAR1\x15", b"WARC/1."
ARROW_FILE_START, ARROW_STREAM_START = b"ARROW1\0", b"\xff\xff\xff\xff"
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")

_OTHER_FORMATS = {
    b"\xfd7zXZ": "an xz",
    b"BZh91AY": "a bzip2",
    b"PK\x03\x04": "a zip or Office",
    b"\xd0\xcf\x11\xe0": "an Office",
    b"%PDF-": "a PDF",
}


def find_files(name: str | Path, split: Split | None = None) -> list[Path]:
    """The file, or the files of a folder (at any depth) or a glob, sorted by path.

    Hidden files are left out, and so is a README, a licence or a marker such as _SUCCESS that lies among records.
    With `split`, so are a data set's other splits.
    """
    path = user_path(name)
    if path.exists() or not glob.has_magic(str(path)):
        matches = [path]
    else:
        matches = list(map(Path, glob.iglob(str(path), recursive=True)))  # noqa: PTH207
    by_target: dict[str, Path] = {}
    for file in sorted(file for match in matches for file in files_under(match)):
        require_file(file)
        by_target.setdefault(os.path.realpath(file), file)
    if not (files := list(by_target.values())):
        raise MtnlgError(f"{path} {'holds' if path.exists() else 'matches'} no file. Check the path.")
    files = without_descriptions(files)
    return of_split(files, split) if split else files


def files_under(path: Path) -> Iterator[Path]:
    """A folder's files that are not hidden, in no order. Any other path is yielded as it is."""

    def refuse(error: OSError) -> None:
        raise error

    if not path.is_dir():
        yield path
        return
    visited = set()
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:  # A link leads back.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def require_file(path: Path) -> None:
    if path.is_dir():
        raise MtnlgError(f"{path} is a folder. Name the files in it.")
    if not path.exists():
        raise MtnlgError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise MtnlgError(f"{path} is a pipe or a device, which cannot be read twice. Save its text to a file.")


def plain_name(path: Path) -> str:
    """The file's name in lower case, without .gz or .zst."""
    return re.sub(r"\.(gz|zstd?)$", "", path.name.lower())


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """`text_files.open_text`, but a known binary format is refused by name."""
    with text_files.open_bytes(path) as content:
        start = content.read(8)
    if start.startswith(WARC_START):
        raise MtnlgError(f"{path} is a WARC or WET file. Read it with `mtnlg-data curate`.")
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise MtnlgError(f"{path} is {name} file. Save its content as text, JSON Lines, CSV or Parquet.")
    with text_files.open_text(path) as file:
        yield file


def text_chunks(path: Path) -> Iterator[str]:
    """A file's text, with every kind of line ending as LF."""
    line = 1
    with open_text(path) as file:
        while chunk := file.read(CHUNK_CHARACTERS):
            if why_not_text(chunk):
                number, bad = next(item for item in enumerate(chunk.split("\n"), line) if why_not_text(item[1]))
                raise MtnlgError(f"{path}, line {number}: {why_not_text(bad)}")
            line += chunk.count("\n")
            yield chunk


def why_not_text(text: str) -> str | None:
    """The error message for a NUL or an undecodable byte, if `text` has one."""
    return NUL_BYTE if "\0" in text else None if find_surrogate(text) is None else NOT_UTF8
