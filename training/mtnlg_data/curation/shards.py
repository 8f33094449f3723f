"""The files that pass between phases. Each is written atomically, so a task may be killed or run twice."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from datatrove.data import Document

from mtnlg.utils.files import atomic_write

_SIZES = struct.Struct("<II")  # Of a document's origin and text, in bytes.


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def write_array(path: Path, array: np.ndarray) -> None:
    with atomic_write(path) as file:
        np.save(file, array, allow_pickle=False)


def map_array(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def write_documents(path: Path, documents: Iterable[Document]) -> int:
    """Returns how many were written."""
    count = 0
    with atomic_write(path) as file:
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
