"""Opens users' text files: plain, gzip or zstd, in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark."""

from __future__ import annotations

import codecs
import gzip
import importlib
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from mtnlg.errors import MtnlgError

NUL_BYTE = "a NUL byte, as in binary or UTF-16 data. Convert the file to UTF-8, or remove the NULs."
NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8, or convert it with iconv."

_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # A frame, or a skippable one.
# Python's own "surrogateescape" fails on UTF-16 and UTF-32.
_AS_SURROGATE = "mtnlg.surrogate"
codecs.register_error(_AS_SURROGATE, lambda error: ("\udcff", error.end))


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """A file's content, decompressed as it is read."""
    corrupt: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile)
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            elif _ZSTD_MAGIC.match(file.peek(4)):
                zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
                corrupt += (zstd.ZstdError,)
                file = stack.enter_context(zstd.ZstdFile(file))
            yield file
    except corrupt as error:
        raise MtnlgError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from error


@contextmanager
def open_text(path: Path, errors: str = _AS_SURROGATE) -> Iterator[TextIO]:
    """Streams the text, with every line end as LF.

    By default a bad byte becomes a lone surrogate, so that the caller can name or skip its line: see `find_surrogate`.
    """
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.peek(4))
        marked = not encoding.endswith(("-le", "-be"))  # Those are guesses from NULs, which binary data has too.
        with io.TextIOWrapper(file, encoding if marked else "utf-8", errors) as text:
            yield text


def read_text(path: Path, limit: int = -1) -> str:
    """The whole text, or its first `limit` characters. A bad byte is an error that names its line."""
    with open_text(path) as file:
        text = file.read(limit)
    if (index := find_surrogate(text)) is not None:
        line = text.count("\n", 0, index) + 1
        raise MtnlgError(f"{path}, line {line}: {NOT_UTF8}")
    if "\0" in text[:4]:
        raise MtnlgError(f"{path}, line 1: {NUL_BYTE}")
    return text


def find_surrogate(text: str) -> int | None:
    """The index of the first lone surrogate. Encoding finds it many times faster than a regular expression."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
