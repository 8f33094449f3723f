"""Reads records from text, JSON Lines, Parquet, WARC and WET files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.utils.text_files import NUL_BYTE, open_bytes
from mtnlg_data import documents
from mtnlg_data.curation.records import Record, parts
from mtnlg_data.curation.web import LARGEST_PAGE_BYTES, page_record, warc_records
from mtnlg_data.records.fields import BadRecord, checked_text, value_under
from mtnlg_data.records.files import PARQUET_START, WARC_START, open_text, why_not_text

_PARQUET_BATCH_ROWS = 64
_PARQUET_BUFFER_BYTES = 1 << 20


def read_records(path: Path, text_key: str, longest: int, skip_bad: bool) -> Iterator[Record]:
    """A text file comes in parts of at most `longest` characters. A bad record raises, unless `skip_bad`."""
    try:
        for record in _records(path, text_key, longest):
            if record.kind == "bad" and not skip_bad:
                raise MtnlgError(f"{record.origin}: {record.text}")
            yield record
    except MtnlgError as error:
        if not skip_bad:
            raise MtnlgError(f"{error} `--skip-bad` counts bad records and leaves them out.") from None
        yield Record(str(path), f"{error} The rest of the file is left out.", "bad")


def is_parquet(path: Path) -> bool:
    return _begins_with(path, PARQUET_START) or documents.plain_name(path).endswith(".parquet")


def parquet_rows(path: Path, column: str | None = None) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
            names = table.schema_arrow.names
            if column and column not in names:
                raise MtnlgError(f"{path} has no column '{column}'. {suggestion(column, names)} Set it as text_key.")
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, columns=column and [column], use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise MtnlgError(f"{path} is not valid Parquet ({error}). Copy or download it again.") from error


def _records(path: Path, text_key: str, longest: int) -> Iterator[Record]:
    name = documents.plain_name(path)
    if is_parquet(path):
        for number, row in enumerate(parquet_rows(path, text_key), 1):
            yield _keyed(f"{path}, row {number}", row, text_key)
    elif _begins_with(path, WARC_START) or name.endswith((".warc", ".wet")):
        yield from warc_records(path)
    elif name.endswith((".html", ".htm")):
        with open_bytes(path) as file:
            yield page_record(str(path), file.read(LARGEST_PAGE_BYTES + 1), "text/html")
    elif documents.is_json_lines(path, text_key):
        for number, line in documents.numbered_lines(path):
            yield _keyed(f"{path}, line {number}", line, text_key)
    else:
        yield from _text_records(path, longest)


def _begins_with(path: Path, start: bytes) -> bool:
    with open_bytes(path) as file:
        return file.read(len(start)) == start


def _keyed(origin: str, record: str | dict[str, Any], key: str) -> Record:
    try:
        values = documents.parse_record(record) if isinstance(record, str) else record
        return Record(origin, checked_text(value_under(key, values, "Set it as text_key."), f"'{key}'"))
    except BadRecord as cause:
        return Record(origin, str(cause), "bad")


def _text_records(path: Path, longest: int) -> Iterator[Record]:
    first_line = 1
    with open_text(path) as file:
        for text in parts(iter(lambda: file.read(documents.CHUNK_CHARACTERS), ""), longest):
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
