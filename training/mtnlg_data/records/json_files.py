"""Streams the objects of JSON Lines files, and of JSON arrays or objects that span lines."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from mtnlg.errors import MtnlgError
from mtnlg_data.records.fields import BadRecord, Fields
from mtnlg_data.records.files import open_text, text_chunks, why_not_text

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_TOKEN = 16  # Apart from strings: "-Infinity", or two escapes that make one character.
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "instances", "train")
_TOO_DEEP = "the JSON is nested too deeply, or holds a number that is too long."


def json_lines(path: Path) -> Iterator[tuple[int, Fields | BadRecord]]:
    for number, line in numbered_lines(path):
        try:
            yield number, parse_record(line)
        except BadRecord as cause:
            yield number, cause


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line := trimmed(line):
                yield number, line


def trimmed(line: str) -> str:
    return line.lstrip("\ufeff").strip()  # Concatenating files leaves byte-order marks in the middle.


def parse_record(line: str) -> Fields:
    if cause := why_not_text(line):
        raise BadRecord(cause)
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        advice = "Is the line cut short?" if line.startswith("{") and not line.endswith("}") else "Correct the line."
        raise BadRecord(f"{_invalid(error)} at column {error.colno}). {advice}") from None
    except (ValueError, RecursionError):
        raise BadRecord(_TOO_DEEP) from None
    if not isinstance(record, dict):
        raise BadRecord("expected one JSON object on each line.")
    return record


def json_values(path: Path) -> Iterator[tuple[int, Fields | BadRecord]]:
    """The objects of arrays, or objects one after another, each with its first line. Only one is held at a time."""
    stream = _Stream(path)
    while stream.peek():
        if not stream.take("["):
            yield stream.record()
            continue
        while not stream.take("]"):
            yield stream.record()
            if not stream.take(",") and stream.peek() != "]":
                stream.fail("not valid JSON (a comma or a closing ] is missing). Is the file cut short?")


def wrapped_records(whole: Fields | BadRecord, record_keys: Collection[str]) -> list[Fields]:
    """The records of an object that holds a whole table: {"data": [...]}, lists as columns, or pandas' `to_json`."""
    if isinstance(whole, BadRecord) or not whole:
        return []
    values = list(whole.values())
    if _all(dict, values):
        if all(map(str.isdecimal, whole)):
            return values
        if all(map(str.isdecimal, values[0])) and all(column.keys() == values[0].keys() for column in values):
            return [{name: column[index] for name, column in whole.items()} for index in values[0]]
    names, rows = whole.get("columns", []), whole.get("data", [])
    if _all(str, names) and _all(list, rows):
        is_even = all(len(row) == len(names) for row in rows)
        return [dict(zip(names, row, strict=True)) for row in rows] if is_even else []
    if _all(list, values) and len(set(map(len, values))) == 1 and not any(_all(dict, column) for column in values):
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    lists = [key for key, value in whole.items() if _all(dict, value)]
    if len(lists) != 1 or lists[0] not in _WRAPPER_KEYS or any(key in record_keys for key in whole):
        return []
    if "paragraphs" in whole[lists[0]][0]:  # SQuAD's file, which has a reader of its own.
        return []
    shared = {key: value for key, value in whole.items() if key != lists[0]}  # Read, or named as unread.
    return [shared | row for row in whole[lists[0]]]


def _all(kind: type, items: object) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


class _Stream:
    """A window that moves over a file's text, for the standard library's decoder."""

    def __init__(self, path: Path) -> None:
        self._path, self._chunks = path, text_chunks(path)
        self._text, self._start, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._start)
            self._advance(space.end() if space else self._start)
            if self._start < len(self._text) or not self._read_more():
                return self._text[self._start : self._start + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._start += 1
        return found

    def record(self) -> tuple[int, Fields | BadRecord]:
        self.peek()
        line, value = self._line, self._value()
        return line, value if isinstance(value, dict) else BadRecord('expected a JSON object, such as {"text": "..."}.')

    def fail(self, cause: str) -> NoReturn:
        raise MtnlgError(f"{self._path}, line {self._line}: {cause}") from None

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._start)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if not (is_cut and self._read_more()):
                    self._advance(error.pos)
                    self.fail(f"{_invalid(error)}). {'Is the file cut short?' if is_cut else 'Correct the line.'}")
            except (ValueError, RecursionError):
                self.fail(_TOO_DEEP)
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._start, end)
        self._start = end

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long record is not parsed over and over."""
        unread, parts, size = self._text[self._start :], [], 0
        while size <= len(unread) and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            size += len(chunk)
        if parts:
            self._text, self._start = "".join([unread, *parts]), 0
        return bool(parts)


def _invalid(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')}"
