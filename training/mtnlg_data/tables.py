"""Reads labelled files whole, as people save them: plain or gzipped, with any byte-order mark and line ends."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError

Row = dict[str, Any]
_Raw = TypeVar("_Raw")
_Made = TypeVar("_Made")
_SURROGATE = re.compile("[\ud800-\udfff]")


def find(path: Path) -> Path | None:
    """`path`, or its gzipped copy."""
    return next((each for each in (path, path.with_name(f"{path.name}.gz")) if each.exists()), None)


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MtnlgError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MtnlgError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, 1)


def read_json_lines(path: Path) -> Iterator[tuple[int, Row]]:
    for number, line in read_lines(path):
        if not isinstance(row := _parse(line, path, number), dict):
            raise MtnlgError(f"{path}, line {number}: expected a JSON object. Write one object on each line.")
        yield number, row


def read_table(path: Path, content: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, the header too, with the number of the row's first line."""
    header = content.lstrip("\n").partition("\n")[0]
    delimiter = "\t" if "\t" in header else max(",;", key=header.count)
    # Spreadsheets quote cells. GLUE's files do not, and have stray quotes that would swallow whole lines.
    cell = rf'(?:"(?:[^"]++|"")*+"|[^"{delimiter}\n]*+)'
    is_quoted = delimiter != "\t" or re.fullmatch(rf"{cell}(?:[\t\n]{cell})*+", content)
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    reader = csv.reader(
        io.StringIO(content),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != "\t",
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise MtnlgError(
            f"{path}, line {number}: a quote is not closed ({error}). Double the quotes in a cell."
        ) from None


def convert(path: Path, numbered: Iterable[tuple[int, _Raw]], to_row: Callable[[_Raw], _Made]) -> list[_Made]:
    """Apply `to_row` to each line, and name the line that it fails on."""
    rows = []
    for number, raw in numbered:
        try:
            rows.append(to_row(raw))
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise MtnlgError(f"{path}, line {number}: {cause}. Correct the line, or get the file again.") from None
    return rows


def text(row: Row, key: str) -> str:
    if not isinstance(value := row[key], str) or not value.strip():
        raise ValueError(f"'{key}' should be a text that is not blank")
    if _SURROGATE.search(value):
        raise ValueError(f"'{key}' has half of a surrogate pair")
    return value


def label(value: object, names: list[Any]) -> int:
    if value not in names:
        raise ValueError(f"the label is {value!r}, and should be one of {', '.join(map(str, names))}")
    return names.index(value)


def _parse(content: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise MtnlgError(f"{place}: not valid JSON ({error.msg}). Correct the line, or get the file again.") from None
    except (RecursionError, ValueError):
        raise MtnlgError(
            f"{path}, line {first_line}: the JSON is too deep, or a number too long. Correct it."
        ) from None
