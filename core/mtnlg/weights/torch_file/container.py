"""Where a torch file keeps its pickle: in a zip archive or, before torch 1.6, after three short pickles."""

from __future__ import annotations

import io
import pickletools
import zipfile
from pathlib import Path
from typing import BinaryIO

_OLD_MAGIC = 0x1950A86A20F9469CFC6C


def open_archive(file: BinaryIO) -> zipfile.ZipFile | None:
    """None for the older format."""
    file.seek(0)
    return zipfile.ZipFile(file) if file.read(4) == b"PK\x03\x04" else None


def find_pickle(file: BinaryIO, archive: zipfile.ZipFile | None) -> BinaryIO:
    """A stream positioned at the pickle of the saved object."""
    if archive is not None:
        return io.BytesIO(archive.read(archive.namelist()[0].partition("/")[0] + "/data.pkl"))
    file.seek(0)
    if _OLD_MAGIC.to_bytes(10, "little") not in file.read(32):
        raise ValueError("it does not start as a torch file does")
    file.seek(0)
    for _ in ("magic number", "version", "system"):
        strings_in(file)
    return file


def strings_in(pickled: BinaryIO) -> list[str]:
    """The strings in the next pickle, which is scanned and not loaded."""
    return [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]


def tensor_names(path: Path) -> list[str]:
    """Of a saved state dict, without importing torch."""
    with path.open("rb") as file:
        strings = strings_in(find_pickle(file, open_archive(file)))
    return [text for text in strings if text.endswith((".weight", ".bias", ".gamma", ".beta"))]
