"""Reads a source's documents: from WARC, WET, HTML and text files, or through the reader of records."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.text_files import NUL_BYTE, open_bytes
from mtnlg_data.curation.records import Record, parts
from mtnlg_data.curation.web import LARGEST_PAGE_BYTES, page_record, warc_records
from mtnlg_data.records import reader
from mtnlg_data.records.fields import BadRecord, Lookup, checked_text
from mtnlg_data.records.files import CHUNK_CHARACTERS, WARC_START, open_text, plain_name, why_not_text


def read_records(path: Path, text_key: str, longest: int, skip_bad: bool) -> Iterator[Record]:
    """A text file comes in parts of at most `longest` characters. A bad record raises, unless `skip_bad`."""
    try:
        for record in _records(path, text_key, longest, skip_bad):
            if record.kind == "bad" and not skip_bad:
                raise MtnlgError(f"{record.origin}: {record.text}")
            yield record
    except MtnlgError as error:
        if not skip_bad:
            raise MtnlgError(f"{error} `--skip-bad` counts bad records and leaves them out.") from None
        yield Record(str(path), f"{error} The rest of the file is left out.", "bad")


def _records(path: Path, text_key: str, longest: int, skip_bad: bool) -> Iterator[Record]:
    name = plain_name(path)
    with open_bytes(path) as file:
        is_warc = file.read(len(WARC_START)) == WARC_START
    if is_warc or name.endswith((".warc", ".wet")):
        yield from warc_records(path)
    elif name.endswith((".html", ".htm")):
        with open_bytes(path) as file:
            yield page_record(str(path), file.read(LARGEST_PAGE_BYTES + 1), "text/html")
    elif reader.file_format(path, [text_key]) == "text":
        yield from _text_records(path, longest)
    else:
        yield from _keyed_records(path, text_key, skip_bad)


def _keyed_records(path: Path, key: str, skip_bad: bool) -> Iterator[Record]:
    unparsed: list[Record] = []

    def on_bad(message: str) -> None:
        line, _, cause = message.removeprefix(str(path)).partition(": ")
        unparsed.append(Record(f"{path}{line}", cause, "bad"))

    def is_text(column: str) -> bool:
        return Lookup({column: ""}).has(key)

    for record in reader.read_records(path, [key], on_bad=on_bad if skip_bad else None, wanted=is_text):
        yield from unparsed
        unparsed.clear()
        try:
            yield Record(
                record.where, checked_text(Lookup(record.fields).require(key, "Set it as text_key."), f"'{key}'")
            )
        except BadRecord as cause:
            yield Record(record.where, str(cause), "bad")
    yield from unparsed


def _text_records(path: Path, longest: int) -> Iterator[Record]:
    first_line = 1
    with open_text(path) as file:
        for text in parts(iter(lambda: file.read(CHUNK_CHARACTERS), ""), longest):
            origin, lines = f"{path}, line {first_line}", text.count("\n")
            if why_not_text(text):
                good_lines = []
                for number, line in enumerate(text.split("\n"), first_line):
                    if "\0" in line:  # The rest of the file is probably binary too.
                        raise MtnlgError(f"{path}, line {number}: {NUL_BYTE}")
                    if cause := why_not_text(line):
                        yield Record(f"{path}, line {number}", cause, "bad")
                    else:
                        good_lines.append(line)
                text = "\n".join(good_lines)
            yield Record(origin, text)
            first_line += lines
