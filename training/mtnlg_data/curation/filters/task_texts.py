"""Every text in an evaluation task's files, as they are published, whatever their fields are called."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json
from mtnlg_data.records.files import plain_name, text_chunks
from mtnlg_data.records.reader import file_format, read_records


def task_texts(path: Path) -> Iterator[str]:
    """No record is ever skipped, which would leave its passage in the corpus."""
    found = file_format(path)
    try:
        records = [] if found == "text" else list(read_records(path))
    except MtnlgError:
        if found == "json":  # It may hold other things than objects.
            yield from _strings(read_json(path))
            return
        if found != "table" or plain_name(path).endswith(".csv"):
            raise
        records = []  # Published TSV files have ragged lines.
    yield from _strings([record.fields for record in records])
    if found in ("text", "table"):
        lines = "".join(text_chunks(path)).split("\n")
        if records:  # What was taken for a title or a header may be examples.
            lines = [*lines[: records[0].number - 1], *records[0].fields]
        yield from (cell for line in lines for cell in line.split("\t"))


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value.encode(errors="replace").decode()
        elif isinstance(value, dict | list | tuple):
            waiting.extend(value.values() if isinstance(value, dict) else value)
