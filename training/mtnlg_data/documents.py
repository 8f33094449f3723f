"""Reads documents from text files and from records."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import printable
from mtnlg_data import first_rules
from mtnlg_data.records.fields import BadRecord, Fields, Lookup, checked_text, is_empty
from mtnlg_data.records.files import CHUNK_CHARACTERS, require_file, text_chunks
from mtnlg_data.records.messages import MESSAGES_KEYS, holds_messages
from mtnlg_data.records.reader import Format, file_format, read_records

FIRST_RULES, RULES = 1, 2  # Versions of the reading rules: what tokens a file's content becomes.

_MOST_UNREAD_KEYS = 20
_Item = TypeVar("_Item")


class Reader:
    """Reads a list of files, and keeps count of what it leaves out: empty and bad records, and unread keys."""

    def __init__(self, paths: Iterable[str | Path], skip_bad: bool, rules: int, columns: Collection[str]) -> None:
        self.paths = [Path(path) for path in paths]
        for path in self.paths:
            require_file(path)
        self.skip_bad, self.rules, self._columns = skip_bad, rules, columns
        self._reset_counts()

    def format_of(self, path: Path) -> Format:
        return "json lines" if self.rules == FIRST_RULES else file_format(path, self._columns)

    def _reset_counts(self) -> None:
        self.empty_documents = self.bad_lines = 0
        self.first_bad_line: str | None = None
        self.unread_keys: list[str] = []
        self._has_decomposed_text = self._has_padded_cells = False

    @property
    def notes(self) -> list[str]:
        """What the user should know about the last reading."""
        notes = {
            f"keys that are not read: {', '.join(self.unread_keys)}": self.unread_keys,
            f"{self.empty_documents:,} left out as empty": self.empty_documents,
            "some text is not in Unicode's NFC form (accents apart from their letters), and is tokenized as it is": (
                self._has_decomposed_text
            ),
            "some cells begin or end with a space, which is tokenized too": self._has_padded_cells,
        }
        return [printable(note) for note, applies in notes.items() if applies]

    def _checked_form(self, text: str) -> str:
        """Text is never normalized, as the server and transformers do not normalize it either."""
        self._has_decomposed_text = self._has_decomposed_text or not unicodedata.is_normalized("NFC", text)
        return text

    def _from_all_files(self, read: Callable[[Path], Iterable[_Item]]) -> Iterator[_Item]:
        self._reset_counts()
        found = False
        for path in self.paths:
            try:
                for item in read(path):
                    found = True
                    yield item
            except MtnlgError as error:
                if len(self.paths) == 1:
                    raise
                raise MtnlgError(f"{error} To leave the file out, name the others with a glob.") from None
        if not found:
            where = self.paths[0] if len(self.paths) == 1 else f"any of the {len(self.paths)} files"
            advice = f"The first bad line: {self.first_bad_line}" if self.bad_lines else "Give a file that holds some."
            raise MtnlgError(f"There is no text in {where}. {advice}")

    def _records(
        self, path: Path, convert: Callable[[Fields], _Item | None], wanted: Callable[[str], bool] | None = None
    ) -> Iterator[_Item]:
        """`convert` gives None for an empty record."""
        form = self.format_of(path)
        for record in read_records(path, self._columns, on_bad=self._bad, wanted=wanted, form=form):
            try:
                item = convert(record.fields)
            except (BadRecord, MtnlgError) as cause:
                self._bad(f"{record.where}: {cause}")
                continue
            if item is None:
                self.empty_documents += 1
                continue
            if form == "table" and not self._has_padded_cells:
                cells = (cell for key, cell in record.fields.items() if key not in self.unread_keys and cell.strip())
                self._has_padded_cells = any(cell != cell.strip(" \t\xa0") for cell in cells)
            yield item

    def _bad(self, message: str) -> None:
        if not self.skip_bad:
            raise MtnlgError(f"{message} `mtnlg-data tokenize --skip-bad` leaves such records out.") from None
        self.bad_lines += 1
        self.first_bad_line = self.first_bad_line or message

    def _note_unread(self, keys: Iterable[str]) -> None:
        for key in keys:
            if len(self.unread_keys) <= _MOST_UNREAD_KEYS and (key := str(key)[:40]) not in self.unread_keys:
                self.unread_keys.append(key if len(self.unread_keys) < _MOST_UNREAD_KEYS else "and more")


class DocumentReader(Reader):
    """Yields each document as chunks of text.

    A text file is one document and is streamed: consume all its chunks before asking for the next document.
    """

    def __init__(
        self, paths: Iterable[str | Path], text_key: str | None = None, skip_bad: bool = False, rules: int = RULES
    ) -> None:
        self.text_key, self._refuses_chats = text_key or "text", not text_key and rules != FIRST_RULES
        super().__init__(paths, skip_bad, rules, [self.text_key])

    def __iter__(self) -> Iterator[Iterable[str]]:
        return self._from_all_files(self._documents)

    def format_of(self, path: Path) -> Format:
        if self.rules == FIRST_RULES and not first_rules.is_json_lines(path, self.text_key):
            return "text"
        return super().format_of(path)

    def _documents(self, path: Path) -> Iterator[Iterable[str]]:
        if (form := self.format_of(path)) != "text":
            yield from self._records(
                path, lambda fields: self._chunks(fields, form), lambda column: Lookup({column: ""}).has(self.text_key)
            )
        elif any(chunk.strip() for chunk in text_chunks(path)):
            yield map(self._checked_form, text_chunks(path))
        else:
            self.empty_documents += 1

    def _chunks(self, fields: Fields, form: Format) -> list[str] | None:
        record = Lookup(fields)
        advice = "Set the key with --text-key or text_key; for fine-tuning, set prompt_key and reply_key."
        if form == "table":
            advice += " It is read as a table, which needs a header. If it is prose, end its name in .md."
        if self._refuses_chats and any(holds_messages(record.peek(key)) for key in MESSAGES_KEYS):
            raise BadRecord("it is a chat, and the first record is text. Make a source of each kind, or set text_key.")
        text = record.require(self.text_key, advice)
        self._note_unread(record.unread())
        if text is None and form in ("parquet", "arrow"):  # An empty cell.
            return None
        return None if is_empty(checked_text(text, f"'{self.text_key}'")) else in_chunks(self._checked_form(text))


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
