"""Streams the rows of Parquet files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.utils.text_files import open_bytes
from mtnlg_data.records.fields import Fields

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


def _plain(value: Any) -> Any:
    """A struct has every key that any row has, and null where its own row had none."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, bytes):  # Older writers do not mark their strings.
        return value.decode(errors="surrogateescape")
    return list(map(_plain, value)) if isinstance(value, list) else value
