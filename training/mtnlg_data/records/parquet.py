"""Streams the rows of Parquet and Arrow files."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.utils.text_files import open_bytes
from mtnlg_data.records.fields import Fields
from mtnlg_data.records.files import ARROW_FILE_START, ARROW_STREAM_START

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20


def parquet_rows(path: Path, wanted: Callable[[str], bool] | None = None) -> Iterator[Fields]:
    """With `wanted`, the other columns are not decoded, and hold `...`."""
    import pyarrow  # Only Parquet pays for importing it.
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            unread = dict.fromkeys(table.schema_arrow.names, ...)
            columns = list(filter(wanted, unread)) if wanted else None
            for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="lossy"):
                    yield unread | {name: _plain(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise MtnlgError(f"{path} is not valid Parquet ({error}). Copy or download it again.") from error


def arrow_rows(path: Path) -> Iterator[Fields]:
    """Arrow's streams, which `datasets` saves, or its files, which Feather's are."""
    import pyarrow

    try:
        with open_bytes(path) as file:
            table = _open_arrow(file)
            is_stream = isinstance(table, pyarrow.RecordBatchReader)
            for batch in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
                for start in range(0, len(batch), _BATCH_ROWS):
                    for row in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
                        yield {name: _plain(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise MtnlgError(f"{path} is not valid Arrow ({error}). Copy or download it again.") from error


def schema_metadata(path: Path) -> dict[bytes, bytes]:
    """Of a Parquet or Arrow file whose rows can be read."""
    import pyarrow.parquet

    with open_bytes(path) as file:
        is_arrow = file.peek(8).startswith((ARROW_FILE_START, ARROW_STREAM_START))
        return (_open_arrow(file).schema if is_arrow else pyarrow.parquet.read_schema(file)).metadata or {}


def _open_arrow(file: io.BufferedReader) -> Any:
    import pyarrow.ipc

    return (pyarrow.ipc.open_file if file.peek(8).startswith(ARROW_FILE_START) else pyarrow.ipc.open_stream)(file)


def _plain(value: Any) -> Any:
    """A struct has every key that any row has, and null where its own row had none."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, bytes):  # Older writers do not mark their strings.
        return value.decode(errors="surrogateescape")
    return list(map(_plain, value)) if isinstance(value, list) else value
