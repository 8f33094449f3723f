"""Safetensors files, read and written a part at a time. The library's writer needs every tensor in memory at once."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
import xxhash

from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.parallel.regions import Region

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# With those that mean something only beside a scale.
RAW_DTYPES = DTYPES | {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
RAW_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
DTYPE_NAMES = {dtype: name for name, dtype in RAW_DTYPES.items()}
CHECKSUM_BLOCK_BYTES = 1 << 24

_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_WINDOW_BYTES = 1 << 24


def as_integers(tensor: torch.Tensor) -> np.ndarray:
    """A view for numpy, which has no bf16. numpy copies on one thread, so a busy core cannot stall it."""
    return tensor.view(_SAME_SIZE_INTEGER[tensor.dtype.itemsize]).numpy()


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of storage elements that a strided tensor covers."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


class Record(NamedTuple):
    """The bytes of a torch file that hold one or more tensors. Older files have no CRC-32."""

    offset: int
    size: int
    crc: int | None


@dataclass(frozen=True)
class StoredTensor:
    """The location of one tensor's bytes in a file."""

    path: Path
    key: str
    dtype_name: str
    shape: tuple[int, ...]
    offset: int
    size: int
    strides: tuple[int, ...]  # In elements.
    record: Record | None = None

    @property
    def dtype(self) -> torch.dtype:
        if self.dtype_name not in DTYPES:
            raise MtnlgError(f"{self.path}: {self.key} is {self.dtype_name}; use a floating-point copy of the model.")
        return DTYPES[self.dtype_name]

    def raw(self) -> StoredTensor:
        """As a part of a quantized matrix, which may hold integers or FP8."""
        return _RawTensor(**vars(self))

    @property
    def is_column_major(self) -> bool:
        return len(self.shape) == 2 and min(self.shape) > 1 and self.strides[0] < self.strides[1]

    def transposed(self) -> StoredTensor:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def with_unit_axes(self, shape: tuple[int, ...]) -> StoredTensor | None:
        """It in `shape`, or None if that differs from its own in more than axes of size 1."""
        long = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        if [size for size, _ in long] != [size for size in shape if size != 1]:
            return None
        return replace(self, shape=shape, strides=tuple(0 if size == 1 else long.pop(0)[1] for size in shape))

    def view(self, region: Region) -> StoredTensor:
        """A box of it, whose ranges may have steps."""
        axes, width = list(zip(region, self.strides, strict=True)), self.dtype.itemsize
        shape, strides = regions.shape_of(region), tuple(axis.step * stride for axis, stride in axes)
        offset = self.offset + width * sum(axis.start * stride for axis, stride in axes)
        return replace(self, shape=shape, strides=strides, offset=offset, size=width * extent(shape, strides))

    def rows(self, rows: range) -> StoredTensor:
        return self.view(regions.with_axis(regions.whole(self.shape), 0, rows))

    def _bytes(self, start: int, stop: int) -> np.ndarray:
        """An mmap of these bytes, which is unmapped when the array is freed."""
        skipped = (self.offset + start) % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        with self.path.open("rb") as file:
            window = mmap.mmap(
                file.fileno(), skipped + stop - start, flags, mmap.PROT_READ, offset=self.offset + start - skipped
            )
        return np.frombuffer(window, np.uint8, offset=skipped)

    def checksum(self, block: int) -> str:
        start = block * CHECKSUM_BLOCK_BYTES
        # A hash object, unlike the one-shot function, releases the GIL.
        return xxhash.xxh3_64(self._bytes(start, min(start + CHECKSUM_BLOCK_BYTES, self.size)).data).hexdigest()

    def read(self, region: Region | None = None) -> torch.Tensor:
        region = region or regions.whole(self.shape)
        self.read_into(region, out := torch.empty(regions.shape_of(region), dtype=self.dtype))
        return out

    def read_into(self, region: Region, out: torch.Tensor) -> None:
        """Copy `region` into `out`, a CPU tensor of the stored type that need not be contiguous."""
        if self.is_column_major:
            return self.transposed().read_into(region[::-1], out.T)
        target = as_integers(out)
        step = max(1, _WINDOW_BYTES // target.itemsize // max(1, self.strides[0]))
        for start in range(0, len(region[0]), step):
            part = self.view(regions.with_axis(region, 0, region[0][start : start + step]))
            strides = [stride * target.itemsize for stride in part.strides]
            target[start : start + step] = np.ndarray(part.shape, target.dtype, part._bytes(0, part.size), 0, strides)


class _RawTensor(StoredTensor):
    @property
    def dtype(self) -> torch.dtype:
        return RAW_DTYPES.get(self.dtype_name) or super().dtype


def damaged(path: Path, reason: str) -> MtnlgError:
    return MtnlgError(f"{path} is damaged: {reason}. Copy or download it again.")


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors in a file, each checked to be all there."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(file_size - 8, _MAX_HEADER_BYTES):
            raise damaged(path, "it has no whole safetensors header (is it cut short, or a Git LFS pointer?)")
        try:
            tensors = {}
            for key, item in json.loads(file.read(length)).items():
                if key != "__metadata__":
                    (start, stop), shape = map(int, item["data_offsets"]), tuple(map(int, item["shape"]))
                    location = (8 + length + start, stop - start, row_major_strides(shape))
                    tensors[key] = StoredTensor(path, key, str(item["dtype"]), shape, *location)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise damaged(path, "its safetensors header cannot be read") from error
    for key, tensor in tensors.items():
        if tensor.offset < 8 + length or tensor.offset + tensor.size > file_size:
            raise damaged(path, f"it ends before {key} does")
        if (dtype := RAW_DTYPES.get(tensor.dtype_name)) and tensor.size != math.prod(tensor.shape) * dtype.itemsize:
            raise damaged(
                path, f"{key} has {tensor.size} bytes, which is not {list(tensor.shape)} of {tensor.dtype_name}"
            )
    return tensors


@dataclass(frozen=True)
class TensorStream:
    """A tensor to be written, as runs of whole rows that are produced on demand."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: Iterable[torch.Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_of(chunk: torch.Tensor) -> memoryview:
    return chunk.contiguous().view(-1).view(torch.uint8).numpy().data


def write_tensors(path: Path, tensors: Mapping[str, TensorStream]) -> dict[str, list[str]]:
    """Write and sync a file; return each tensor's checksums, one for each block of its bytes."""
    # Wider types go first, so that every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    with path.open("wb") as file:
        file.write(_header(ordered))
        checksums = {key: _write_stream(file, key, stream) for key, stream in ordered.items()}
        file.flush()
        os.fsync(file.fileno())
    return checksums


def _header(tensors: Mapping[str, TensorStream]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, stream in tensors.items():
        start, end = end, end + stream.size
        header[key] = {"dtype": DTYPE_NAMES[stream.dtype], "shape": stream.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_stream(file: BinaryIO, key: str, stream: TensorStream) -> list[str]:
    hashes, written = [], 0
    for chunk in stream.chunks:
        data = bytes_of(chunk.detach().to("cpu", stream.dtype))
        while data:  # In runs that do not cross the end of a checksum block.
            if written % CHECKSUM_BLOCK_BYTES == 0:
                hashes.append(xxhash.xxh3_64())
            run = data[: CHECKSUM_BLOCK_BYTES - written % CHECKSUM_BLOCK_BYTES]
            hashes[-1].update(run)
            written, data = written + file.write(run), data[len(run) :]
    if written != stream.size:
        raise ValueError(f"{key} was declared with {stream.size} bytes but supplied {written}")
    return [block.hexdigest() for block in hashes]
