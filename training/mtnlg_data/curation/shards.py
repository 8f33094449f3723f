"""The files that pass between phases. Each appears only when whole, so a task may be killed or run twice."""

from __future__ import annotations

import json
import os
import secrets
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from datatrove.data import Document

_SIZES = struct.Struct("<II")  # Of a document's origin and text, in bytes.


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with new_file(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def write_array(path: Path, array: np.ndarray) -> None:
    with new_file(path) as file:
        np.save(file, array, allow_pickle=False)


def map_array(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def write_documents(path: Path, documents: Iterable[Document]) -> int:
    """Returns their number."""
    count = 0
    with new_file(path) as file:
        for document in documents:
            origin, text = document.id.encode(errors="backslashreplace"), document.text.encode()
            file.writelines([_SIZES.pack(len(origin), len(text)), origin, text])
            count += 1
    return count


def read_documents(path: Path) -> Iterator[Document]:
    with path.open("rb") as file:
        while sizes := file.read(_SIZES.size):
            origin, text = (file.read(size).decode() for size in _SIZES.unpack(sizes))
            yield Document(text, origin)
