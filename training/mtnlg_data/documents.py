"""Reads documents from text and JSON Lines files, plain, gzip or zstd."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.utils import text_files
from mtnlg.utils.text_files import NOT_UTF8, NUL_BYTE, find_surrogate

CHUNK_CHARACTERS = 1 << 16

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LONGEST_SNIFFED_LINE = 1 << 22
_SNIFFED_LINES = 20
_Item = TypeVar("_Item")
PARQUET_START, WARC_START = b"PAR1\x15", b"WARC/1."
_OTHER_FORMATS = {b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"PK\x03\x04": "zip", b"%PDF-": "PDF"}


class BadRecord(Exception):
    """Why one line of a JSON Lines file cannot be used."""


class Reader:
    """Reads a list of files, and counts the empty documents and bad lines that it skips."""

    def __init__(self, paths: Iterable[str | Path], skip_bad: bool) -> None:
        self.paths = [Path(path) for path in paths]
        for path in self.paths:
            require_file(path)
        self.skip_bad = skip_bad
        self.empty_documents = 0
        self.bad_lines = 0
        self.first_bad_line: str | None = None

    def _from_all_files(self, read: Callable[[Path], Iterable[_Item]]) -> Iterator[_Item]:
        self.empty_documents = self.bad_lines = 0
        self.first_bad_line = None
        found = False
        for path in self.paths:
            for item in read(path):
                found = True
                yield item
        if not found:
            where = self.paths[0] if len(self.paths) == 1 else f"any of the {len(self.paths)} files"
            advice = f"The first bad line: {self.first_bad_line}" if self.bad_lines else "Give a file that holds some."
            raise MtnlgError(f"There is no text in {where}. {advice}")

    def _records(self, path: Path, convert: Callable[[dict[str, Any]], _Item]) -> Iterator[_Item]:
        for number, line in numbered_lines(path):
            try:
                item = convert(parse_record(line))
            except (BadRecord, MtnlgError) as cause:
                message = f"{path}, line {number}: {cause}"
                if not self.skip_bad:
                    raise MtnlgError(f"{message} `mtnlg-data tokenize --skip-bad` leaves such lines out.") from None
                self.bad_lines += 1
                self.first_bad_line = self.first_bad_line or message
            else:
                yield item


class DocumentReader(Reader):
    """Yields each document as chunks of text.

    A text file is one document and is streamed: consume all its chunks before asking for the next document.
    """

    def __init__(self, paths: Iterable[str | Path], text_key: str = "text", skip_bad: bool = False) -> None:
        super().__init__(paths, skip_bad)
        self.text_key = text_key

    def __iter__(self) -> Iterator[Iterable[str]]:
        return self._from_all_files(self._documents)

    def _documents(self, path: Path) -> Iterator[Iterable[str]]:
        if is_json_lines(path, self.text_key):
            for text in self._records(path, self._text):
                if text.strip():
                    yield in_chunks(text)
                else:
                    self.empty_documents += 1
        elif any(chunk.strip() for chunk in text_chunks(path)):
            yield text_chunks(path)
        else:
            self.empty_documents += 1

    def _text(self, record: dict[str, Any]) -> str:
        advice = "Set the key with --text-key or text_key; for fine-tuning, set prompt_key and reply_key."
        return checked_text(value_under(self.text_key, record, advice), f"'{self.text_key}'")


def in_chunks(text: str) -> list[str]:
    return [text[start : start + CHUNK_CHARACTERS] for start in range(0, len(text), CHUNK_CHARACTERS)]


def in_batches(
    items: Iterable[_Item], size_of: Callable[[_Item], int], full_size: int, max_items: float = math.inf
) -> Iterator[list[_Item]]:
    """A batch ends with the item that brings it to `full_size`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= full_size or len(batch) >= max_items:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line := _trimmed(line):
                yield number, line


def require_file(path: Path) -> None:
    if path.is_dir():
        raise MtnlgError(f"{path} is a folder. Name the files in it.")
    if not path.exists():
        raise MtnlgError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise MtnlgError(f"{path} is a pipe or a device, which cannot be read twice. Save its text to a file.")


def is_json_lines(path: Path, text_key: str) -> bool:
    """Judged by the name, or else by the first line, so that a misnamed file is not trained on as raw JSON."""
    return _is_named_json(path) or text_key in first_record(path)


def first_record(path: Path) -> dict[str, Any]:
    """Empty if the file does not begin as JSON Lines. A file with a JSON suffix may begin with a few bad lines."""
    with open_text(path) as file:
        lines = filter(None, map(_trimmed, iter(lambda: file.readline(_LONGEST_SNIFFED_LINE), "")))
        for line in islice(lines, _SNIFFED_LINES if _is_named_json(path) else 1):
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line, strict=False), dict):
                    return record
    return {}


def value_under(key: str, record: dict[str, Any], advice: str) -> Any:
    """`advice` says how to name another key."""
    if key not in record:
        choices = f" {suggestion(key, record)} {advice}" if record else ""
        raise BadRecord(f"the object has no key '{key}'.{choices}")
    return record[key]


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{name} should be a string, but is {json.dumps(value, default=repr)[:40]}.")
    if (index := find_surrogate(value)) is not None:
        raise BadRecord(f"the text has half of a surrogate pair, {value[index]!a}. Remove it.")
    return value


def text_chunks(path: Path) -> Iterator[str]:
    """A file's text, with every kind of line ending as LF."""
    line = 1
    with open_text(path) as file:
        while chunk := file.read(CHUNK_CHARACTERS):
            if why_not_text(chunk):
                number, bad = next(item for item in enumerate(chunk.split("\n"), line) if why_not_text(item[1]))
                raise MtnlgError(f"{path}, line {number}: {why_not_text(bad)}")
            line += chunk.count("\n")
            yield chunk


def why_not_text(text: str) -> str | None:
    """The error message for a NUL or an undecodable byte, if `text` has one."""
    return NUL_BYTE if "\0" in text else None if find_surrogate(text) is None else NOT_UTF8


def plain_name(path: Path) -> str:
    """The file's name in lower case, without .gz or .zst."""
    return re.sub(r"\.(gz|zstd?)$", "", path.name.lower())


def _is_named_json(path: Path) -> bool:
    return plain_name(path).endswith(_JSON_SUFFIXES)


def _trimmed(line: str) -> str:
    return line.lstrip("\ufeff").strip()  # Concatenating files leaves byte-order marks in the middle.


def parse_record(line: str) -> dict[str, Any]:
    if cause := why_not_text(line):
        raise BadRecord(cause)
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        if line in ("{", "[") or (line.startswith("[") and not line.endswith("]")):
            raise BadRecord(
                "this JSON spans several lines. Put one object on each line (`jq -c .`, or `jq -c '.[]'` for an array)."
            ) from None
        reason = error.msg.removesuffix(" at")
        advice = "Is the line cut short?" if line.startswith("{") and not line.endswith("}") else "Correct the line."
        raise BadRecord(f"not valid JSON ({reason} at column {error.colno}). {advice}") from None
    except (ValueError, RecursionError):
        raise BadRecord("the JSON is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(record, dict):
        raise BadRecord("expected one JSON object on each line (`jq -c '.[]'` converts an array).")
    return record


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """`text_files.open_text`, but a known binary format is refused by name."""
    with text_files.open_text(path) as file:
        start = cast(BufferedReader, file.buffer).peek(8)
        if start.startswith((PARQUET_START, WARC_START)):
            raise MtnlgError(f"{path} is a Parquet, WARC or WET file. Read it with `mtnlg-data curate`.")
        for magic, name in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise MtnlgError(f"{path} is a {name} file. Convert it to text or JSON Lines: plain, gzip or zstd.")
        yield file
