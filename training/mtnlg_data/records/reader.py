"""Tells a file's format by its content and name, and streams its records.

for path in files.find_files("data/*.csv"):
    for record in read_records(path, columns=["body"]):
        print(record.where, record.fields["body"])
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.utils.text_files import open_bytes
from mtnlg_data.records.csv_files import USUAL_NAMES, looks_like_table, table_records
from mtnlg_data.records.fields import BadRecord, Fields
from mtnlg_data.records.files import (
    ARROW_FILE_START,
    ARROW_STREAM_START,
    JSON_SUFFIXES,
    PARQUET_START,
    TABLE_SUFFIXES,
    open_text,
    plain_name,
    require_file,
)
from mtnlg_data.records.json_files import json_lines, json_values, parse_record, trimmed, wrapped_records
from mtnlg_data.records.parquet import arrow_rows, parquet_rows

Format = Literal["text", "json lines", "json", "table", "parquet", "arrow"]

_SNIFFED_CHARACTERS = 1 << 18
_SOURCE_CODE = re.compile(
    r"\.(pyi?|[jt]sx?|[ch](pp)?|cc|cuh?|java|kt|cs|go|rs|rb|php|swift|lua|r|sh|sql|css|html?|xml|tex|rst|toml|ya?ml)$"
)
_OBJECT = r'\{\s*"(?:[^"\\\n]|\\.)*+"\s*:'
_ARRAY_START = re.compile(rf"\[\s*{_OBJECT}")
_OBJECT_START = re.compile(_OBJECT)
_OBJECTS_BELOW_A_TITLE = re.compile(rf"(?:.*+\n\s*+){{1,3}}(?:\[\s*+)?{_OBJECT}.*+\s*+{_OBJECT}")


class Record(NamedTuple):
    path: Path
    number: int  # Its first line, or its row in Parquet, from 1.
    fields: Fields  # A table's values are all strings.
    unit: str = "line"

    @property
    def where(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


def file_format(path: Path, columns: Collection[str] = ()) -> Format:
    """Content wins over the name. `columns` are names, besides the usual ones, that a table's header may have."""
    require_file(path)
    name = plain_name(path)
    with open_bytes(path) as content:
        magic = content.read(8)
    if magic.startswith((PARQUET_START, ARROW_FILE_START, ARROW_STREAM_START)):
        return "parquet" if magic.startswith(PARQUET_START) else "arrow"
    with open_text(path) as file:
        start = file.read(_SNIFFED_CHARACTERS)
    head, is_named_json = trimmed(start), name.endswith(JSON_SUFFIXES)
    if _ARRAY_START.match(head) or (is_named_json and head.startswith("[")):
        return "json"
    if _OBJECT_START.match(head):
        first, _, rest = head.partition("\n")
        if rest and not _is_record(first) and not _is_record(rest.lstrip().partition("\n")[0]):
            return "json"
        if is_named_json or not rest or rest.lstrip().lstrip("\ufeff").startswith("{"):
            return "json lines"
    if name.endswith(".md") or _SOURCE_CODE.search(name):
        return "text"
    if is_named_json or _OBJECTS_BELOW_A_TITLE.match(head):
        return "json lines"
    if name.endswith(".parquet"):
        return "parquet"
    return "table" if name.endswith(TABLE_SUFFIXES) or looks_like_table(start, columns) else "text"


def read_records(
    path: Path,
    columns: Collection[str] = (),
    *,
    on_bad: Callable[[str], None] | None = None,
    header: Sequence[str] | None = None,
    wanted: Callable[[str], bool] | None = None,
    form: Format | None = None,
) -> Iterator[Record]:
    """Streams a file's records. A file that `file_format` calls text is read as a table.

    A record that cannot be parsed raises, unless `on_bad` takes its message. `header` names the columns of a table
    that has no header. Parquet columns that are not `wanted` are not decoded, and hold `...`. `form` overrides
    `file_format`.
    """
    found = form or file_format(path, columns)
    if found in ("parquet", "arrow"):
        rows = parquet_rows(path, wanted) if found == "parquet" else arrow_rows(path)
        yield from (Record(path, number, row, "row") for number, row in enumerate(rows, 1))
        return
    parse = {"json lines": json_lines, "json": json_values}.get(found)
    numbered = parse(path) if parse else table_records(path, columns, header)
    head = list(islice(numbered, 1))
    if parse and head and (wrapped := wrapped_records(head[0][1], USUAL_NAMES.union(columns))):
        head += islice(numbered, 1)
        if len(head) == 1:  # The file is that one object.
            yield from (Record(path, number, row, "record") for number, row in enumerate(wrapped, 1))
            return
    for number, fields in chain(head, numbered):
        if not isinstance(fields, BadRecord):
            yield Record(path, number, fields)
        elif on_bad:
            on_bad(f"{path}, line {number}: {fields}")
        else:
            raise MtnlgError(f"{path}, line {number}: {fields}")


def first_record(path: Path, columns: Collection[str] = ()) -> Fields:
    """The first record that can be parsed. Empty for text."""
    if file_format(path, columns) == "text":
        return {}
    return next((record.fields for record in read_records(path, columns, on_bad=lambda _: None)), {})


def _is_record(line: str) -> bool:
    with suppress(BadRecord):
        return bool(parse_record(trimmed(line)))
    return False
