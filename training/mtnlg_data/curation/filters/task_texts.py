"""Every text in an evaluation task's files, as they are published, whatever their fields are called."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_data import documents, tables
from mtnlg_data.curation.reading import is_parquet, parquet_rows


def task_texts(path: Path) -> Iterator[str]:
    if is_parquet(path):
        yield from _strings(list(parquet_rows(path)))
        return
    content, name = "".join(documents.text_chunks(path)), documents.plain_name(path)
    try:
        whole = json.loads(content, strict=False)
    except (ValueError, RecursionError):
        whole = None
    if whole is not None:
        yield from _strings(whole)
    elif documents.first_record(path) or name.endswith((".json", ".jsonl", ".ndjson")):
        for number, line in documents.numbered_lines(path):
            try:
                yield from _strings(documents.parse_record(line))
            except documents.BadRecord as cause:  # Skipping a line would leave its passage in the corpus.
                raise MtnlgError(f"{path}, line {number}: {cause}") from None
    elif name.endswith(".csv"):
        yield from (cell for _, row in tables.read_table(path, content) for cell in row)
    else:
        yield from content.replace("\t", "\n").split("\n")


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value.encode(errors="replace").decode()
        elif isinstance(value, dict | list | tuple):
            waiting.extend(value.values() if isinstance(value, dict) else value)
