"""Labelled files as runs of format version 1 read them, so that those resume with the same examples. Never changes."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.text_files import read_text
from mtnlg_data.records.reader import Record
from mtnlg_data.tables import Row, read_json_lines


def version_1_records(path: Path, header: list[str] | None) -> list[Record]:
    content = read_text(path)
    rows = read_json_lines(path) if content.lstrip().startswith("{") else _named_cells(path, content, header)
    return [Record(path, number, row) for number, row in rows]


def _named_cells(path: Path, content: str, header: list[str] | None) -> Iterator[tuple[int, Row]]:
    rows = _table_rows(path, content)
    header = header or [name.strip() for name in next(rows, (0, []))[1]]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise MtnlgError(f"{path} has two columns called {repeated[0][:30]!r}. Rename one.")
    for number, cells in rows:
        if [cell.strip("\ufeff ") for cell in cells] == header:  # Repeated by concatenating files.
            continue
        if any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
            raise MtnlgError(
                f"{path}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                "Correct the line, or quote the cell that holds a separator."
            )
        yield number, dict(zip(header, cells, strict=False))


def _table_rows(path: Path, content: str) -> Iterator[tuple[int, list[str]]]:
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
