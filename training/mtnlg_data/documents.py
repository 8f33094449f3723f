"""Reads documents from text and JSON Lines files, plain, gzip or zstd."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError
from mtnlg_data.records.fields import BadRecord, checked_text, value_under
from mtnlg_data.records.files import CHUNK_CHARACTERS, JSON_SUFFIXES, open_text, plain_name, require_file, text_chunks
from mtnlg_data.records.json_files import numbered_lines, parse_record, trimmed

_LONGEST_SNIFFED_LINE = 1 << 22
_SNIFFED_LINES = 20
_Item = TypeVar("_Item")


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


def is_json_lines(path: Path, text_key: str) -> bool:
    """Judged by the name, or else by the first line, so that a misnamed file is not trained on as raw JSON."""
    return _is_named_json(path) or text_key in first_record(path)


def first_record(path: Path) -> dict[str, Any]:
    """Empty if the file does not begin as JSON Lines. A file with a JSON suffix may begin with a few bad lines."""
    with open_text(path) as file:
        lines = filter(None, map(trimmed, iter(lambda: file.readline(_LONGEST_SNIFFED_LINE), "")))
        for line in islice(lines, _SNIFFED_LINES if _is_named_json(path) else 1):
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line, strict=False), dict):
                    return record
    return {}


def _is_named_json(path: Path) -> bool:
    return plain_name(path).endswith(JSON_SUFFIXES)
