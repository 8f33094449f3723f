"""Turns records and publishers' lines into checked rows. Errors name the line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import parse_json
from mtnlg.utils.text_files import find_surrogate, read_text
from mtnlg_data.records.fields import decoded
from mtnlg_data.records.reader import Record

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


def convert(path: Path, numbered: Iterable[tuple[int, _Raw]], to_row: Callable[[_Raw], _Converted]) -> list[_Converted]:
    """Apply `to_row` to each line, and name the line that it fails on."""
    return [_converted(f"{path}, line {number}", raw, to_row) for number, raw in numbered]


def convert_records(records: Iterable[Record], to_row: Callable[[Row], _Converted]) -> list[_Converted]:
    return [_converted(record.where, record.fields, to_row) for record in records]


def _converted(where: str, raw: _Raw, to_row: Callable[[_Raw], _Converted]) -> _Converted:
    try:
        return to_row(raw)
    except (LookupError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise MtnlgError(f"{where}: {cause}. Correct it, or get the file again.") from None


def lower_keys(row: Row) -> Row:
    """The row, with each key in lower case too."""
    return {key.lower(): value for key, value in row.items()} | row


def nested(cell: Any) -> Any:
    """The list or mapping in a table's cell, written as JSON or as pandas and `datasets` print it. Else the cell."""
    value = decoded(cell)
    return value if isinstance(value, list | dict) else cell


def texts(given: object, key: str) -> list[str]:
    """One text or whole number, or a list of them."""
    values = given if isinstance(given, list) and given else [given]
    return [text({key: str(value) if type(value) is int else value}, key) for value in values]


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
