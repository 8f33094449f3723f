"""Streams the rows of CSV and TSV files as spreadsheets save them, and tells a table from prose."""

from __future__ import annotations

import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise, product
from pathlib import Path
from typing import NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg_data.records.fields import BadRecord, Fields
from mtnlg_data.records.files import open_text, why_not_text

# Column names that mark a row as the header.
USUAL_NAMES = frozenset(
    re.findall(
        r"\w+",
        "text content sentence sentence1 premise question1 label score messages conversations "
        "prompt instruction question input context reply completion response output answer chosen rejected",
    )
)
_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\x1f"  # In place of a separator.
_SNIFFED_ROWS = 50
_MOST_TITLE_LINES = 8
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n')
_NAME = re.compile(r"[^\W\d][\w.#/()-]{0,39}( [\w#/()-]{1,20}){0,2}(?<!\.)")
# Most prose fails this quick test of its first lines: a tab, a separator with no space after it, or a list of words.
_MAY_BE_TABLE = re.compile(r'\t|[,;|](?!")\S|"[,;|]|,"|^\w+( ?[,;] \w+)+\W*$', re.MULTILINE)
_SPACED_QUOTE = re.compile(' +"')
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")

csv.field_size_limit(sys.maxsize)  # A cell may hold a book.


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Layout(NamedTuple):
    separator: str
    header: _Row
    rows: list[_Row]  # The first few below the header.
    is_named: bool  # Whether the header has a known name.
    is_spaced: bool  # People type a space after each separator, in the header too. Otherwise it belongs to the cell.

    @property
    def fit(self) -> float:
        """The share of the rows that are as wide as the header."""
        return sum(len(row.cells) == len(self.header.cells) for row in self.rows) / max(1, len(self.rows))


def table_records(
    path: Path, columns: Collection[str] = (), header: Sequence[str] | None = None
) -> Iterator[tuple[int, Fields | BadRecord]]:
    """Each row under its column names, with the number of its first line."""
    with open_text(path) as file:
        layout = _find_layout(list(islice(file, 20 * _SNIFFED_ROWS)), columns)
    if layout is None:
        return
    start, names = (0, list(header)) if header else (layout.header.line, list(map(_name, layout.header.cells)))
    if cause := why_not_text("".join(names)):
        raise MtnlgError(f"{path}, line {start}: {cause}")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise MtnlgError(f"{path} has two columns called {repeated[0][:30]!r}. Rename one.")
    is_quoted = layout.separator not in ("\t", _ONE_COLUMN) or _quotes_cells(path, layout.separator)
    with open_text(path) as file:
        try:
            for line, cells in _rows(file, layout.separator, is_quoted, layout.is_spaced, start):
                if _name(cells[0]) == names[0] and list(map(_name, cells)) == names and len(names) > 1:
                    continue  # Repeated by concatenating files.
                yield line, _record(names, cells)
        except csv.Error as error:
            raise MtnlgError(f"{path}, {error}") from None


def looks_like_table(head: str, columns: Collection[str] = ()) -> bool:
    """Whether a file that is not named as a table begins with a header and rows that fit it, or with even rows."""
    if not _MAY_BE_TABLE.search("".join(islice(io.StringIO(head), _MOST_TITLE_LINES))):
        return False
    layout = _find_layout(list(io.StringIO(head)), columns)
    if layout is None or not layout.rows or layout.header.line > _MOST_TITLE_LINES:
        return False
    names = [name for name in map(_name, layout.header.cells) if name]
    if len(set(names)) < max(2, len(names)) or not all(map(_NAME.fullmatch, names)):
        return _lacks_only_a_header(layout)
    if layout.is_spaced:  # As are the commas of prose, and the bars of Markdown.
        return layout.is_named and layout.fit >= 0.9 and layout.separator != "|" and " " not in "".join(names)
    return layout.fit >= 0.5 if layout.is_named else layout.fit >= 0.95 and len(layout.rows) > 1


def _lacks_only_a_header(layout: _Layout) -> bool:
    """Even rows of full cells, with tabs between them or a column of numbers."""
    rows = [row.cells for row in (layout.header, *layout.rows)]
    if layout.is_spaced or layout.fit < 1 or len(rows) < 3 or len(rows[0]) < 2 or not all(row[0] for row in rows):
        return False
    return layout.separator == "\t" or any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))


def _record(names: list[str], cells: list[str]) -> Fields | BadRecord:
    if cause := why_not_text("".join(cells)):
        return BadRecord(cause)
    if any(cell.strip() for cell in cells[len(names) :]) or any(names[len(cells) :]):
        return BadRecord(
            f"{len(cells)} cells under a header of {len(names)}. "
            "Correct the line, or quote the cell that holds a separator."
        )
    pairs = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {number}": cell for number, (name, cell) in pairs if name or cell.strip()}


def _find_layout(lines: list[str], columns: Collection[str]) -> _Layout | None:
    """The separator that gives a header with a known name, or else the most even rows."""
    known = USUAL_NAMES | {_name(column).casefold() for column in columns}
    declared = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
    layouts = []
    for separator, is_quoted in product(declared[1] if declared else _SEPARATORS, (True, False)):
        rows: list[_Row] = []
        with suppress(csv.Error):  # The rows before a bad one, or before the end of `lines`, are enough.
            rows.extend(islice(_rows(lines, separator, is_quoted, True, bool(declared), False), _SNIFFED_ROWS))
        if rows:
            index, is_named = _find_header(rows, known)
            is_spaced = separator != "\t" and f"{separator} " in lines[rows[index].line - 1].rstrip()
            layouts.append(_Layout(separator, rows[index], rows[index + 1 :], is_named, is_spaced))
    best = max(layouts, key=lambda x: (x.is_named, len(x.header.cells) > 1, x.fit, len(x.header.cells)), default=None)
    return best._replace(separator=_ONE_COLUMN) if best and len(best.header.cells) == 1 else best


def _find_header(rows: list[_Row], known: Collection[str]) -> tuple[int, bool]:
    """The header's index, after any titles and comments, and whether a known name shows it."""
    filled = [[name.casefold() for name in map(_name, row.cells) if name] for row in rows]
    widest = 0  # Of the rows above, comments aside.
    for index, names in enumerate(filled):
        is_apart = index > 0 and rows[index].line > rows[index - 1].line + 1
        found = [name in known for name in names]
        if len(names) == 1 and _has_wider_header(filled[index + 1 : index + 4], known):
            continue  # A title such as "Messages".
        if any(found) and (len(names) > widest or all(found) or (is_apart and all(map(_NAME.fullmatch, names)))):
            return index, True
        if names and not names[0].startswith("#"):
            widest = max(widest, len(names))
    usual = Counter(map(len, reversed(filled))).most_common(1)[0][0]
    could_be = (len(names) >= usual or (len(names) > 1 and all(map(_NAME.fullmatch, names))) for names in filled)
    return list(could_be).index(True), False


def _has_wider_header(rows: list[list[str]], known: Collection[str]) -> bool:
    return any(
        1 < len(names) == len(below) and all(map(_NAME.fullmatch, names)) and any(name in known for name in names)
        for names, below in pairwise(rows)
    )


def _rows(
    lines: Iterable[str], separator: str, is_quoted: bool, is_spaced: bool, skipped: int, strict: bool = True
) -> Iterator[_Row]:
    """The rows that are not blank, after the first `skipped` lines."""
    read: list[str] = []  # The current row's lines.

    def remembered(line: str) -> str:
        read.append(line.removeprefix("\ufeff"))
        return read[-1]

    reader = csv.reader(
        map(remembered, islice(lines, skipped, None)),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=is_spaced,
        strict=strict,
    )
    line = skipped + 1
    try:
        for cells in reader:
            if is_quoted and any(map(_SPACED_QUOTE.match, cells[1:])):  # Typed by hand, as in: 1, "a, b"
                with suppress(csv.Error):
                    cells = next(csv.reader(read, delimiter=separator, skipinitialspace=True, strict=True))
            read.clear()
            if any(cell.strip() for cell in cells):
                yield _Row(line, cells)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: a quote is not closed ({error}). Double the quotes in a cell.") from None


def _quotes_cells(path: Path, separator: str) -> bool:
    """Spreadsheets quote cells. GLUE's files do not, and have stray quotes that would swallow whole lines."""
    cell = rf'(?:"(?:[^"]++|"")*+"|[^"{separator}\n]*+)'
    row, lines, quotes = re.compile(rf"{cell}(?:{separator}{cell})*+\n?"), [], 0
    with open_text(path) as file:
        for line in file:
            lines.append(line)
            quotes += line.count('"')
            if quotes % 2 == 0:
                if quotes and not row.fullmatch("".join(lines)):
                    return False
                lines, quotes = [], 0
    return not lines


def _name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().strip('"').strip()
