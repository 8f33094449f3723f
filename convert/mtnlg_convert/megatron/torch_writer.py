"""Writes what `torch.load` reads, from streams. `torch.save` needs every tensor in memory at once."""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mtnlg.weights.safetensors_io import TensorStream, bytes_of, row_major_strides

_STORAGES = {
    torch.float64: torch.DoubleStorage,
    torch.float32: torch.FloatStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
}
_ALIGNMENT = 64  # So that the tensors can be mapped.
_HEADER_BYTES = 30 + 4 + 20  # The fixed part, the padding's own header, and the 64-bit sizes.


class _Storage(NamedTuple):
    key: str
    stream: TensorStream


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[_Storage] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, TensorStream):
            return NotImplemented
        self.storages.append(_Storage(str(len(self.storages)), value))
        layout = (self.storages[-1], 0, value.shape, row_major_strides(value.shape))
        return torch._utils._rebuild_tensor_v2, (*layout, False, OrderedDict())

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        return "storage", _STORAGES[value.stream.dtype], value.key, "cpu", math.prod(value.stream.shape)


def write_torch_file(path: Path, content: Any) -> None:
    """Each `TensorStream` in `content` loads as a tensor."""
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(content)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, stream in pickler.storages:
            item = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(file.tell() + _HEADER_BYTES + len(item.filename)) % _ALIGNMENT
            item.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(item, "w", force_zip64=True) as record:
                for chunk in stream.chunks:
                    record.write(bytes_of(chunk))
