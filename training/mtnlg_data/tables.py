"""Reads small labelled files whole: JSON Lines, CSV and TSV. Errors name the line."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import parse_json
from mtnlg.utils.text_files import find_surrogate, read_text

Row = dict[str, Any]
_Raw = TypeVar("_Raw")
_Converted = TypeVar("_Converted")


def find(path: Path) -> Path | None:
    """`path`, or its gzipped copy."""
    return next((each for each in (path, path.with_name(f"{path.name}.gz")) if each.exists()), None)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def read_json_lines(path: Path) -> Iterator[tuple[int, Row]]:
    for number, line in read_lines(path):
        if not isinstance(row := parse_json(line, path, number), dict):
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


def convert(path: Path, numbered: Iterable[tuple[int, _Raw]], to_row: Callable[[_Raw], _Converted]) -> list[_Converted]:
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
    if find_surrogate(value) is not None:
        raise ValueError(f"'{key}' has half of a surrogate pair")
    return value


def label(value: object, names: list[Any]) -> int:
    if value not in names:
        raise ValueError(f"the label is {value!r}, and should be one of {', '.join(map(str, names))}")
    return names.index(value)
