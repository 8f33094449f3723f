"""The pieces' external weights: the checkpoint's own shards, or two more files per rank when quantized."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import torch
import xxhash

from mtnlg.checkpoint.manifest import slice_key
from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.errors import MtnlgError
from mtnlg.onnx.manifest import CONVERT_AGAIN, NO_INT8, Conversion, Subgraph, Weight, rank_name
from mtnlg.parallel.layout import stage_of
from mtnlg.parallel.sharding import shard_of
from mtnlg.weights.base import WEIGHT
from mtnlg.weights.dtypes import PRECISIONS
from mtnlg.weights.quantization import QuantizedShard, pack_int4
from mtnlg.weights.safetensors_io import CHECKSUM_BLOCK_BYTES, StoredTensor, TensorStream, read_header, write_tensors

DTYPES = PRECISIONS | {"int32": torch.int32}


class ExternalTensor(NamedTuple):
    stored: StoredTensor
    checksums: tuple[str, ...]

    @property
    def weight(self) -> Weight:
        return Weight(file=self.stored.path.name, key=self.stored.key, checksums=self.checksums)


class QuantizedMatrix(NamedTuple):
    shard: QuantizedShard
    values: ExternalTensor
    scales: ExternalTensor


class ShardFiles:
    """The slices of a checkpoint that was written in the pieces' own layout, so that each rank's are whole."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config, self._table, self._tp = checkpoint.config, checkpoint.table, checkpoint.manifest.tp
        slices = checkpoint.manifest.slices
        headers = {file: read_header(checkpoint.folder / file) for file in {item.file for item in slices}}
        self._tensors = {item.key: ExternalTensor(headers[item.file][item.key], item.checksums) for item in slices}

    def of(self, name: str, rank: int) -> list[ExternalTensor]:
        """The slices of a rank's shard of `name`, to concatenate on axis 0. Replicated ones are in one rank's file."""
        spec = self._table[name]
        slices = shard_of(self._config, spec, self._tp, rank).slices
        return [self._tensors[slice_key(spec.tied_to or name, WEIGHT, item.region)] for item in slices]


def write_quantized(
    checkpoint: Checkpoint, conversion: Conversion, stage: int, rank: int, advance: Callable[[int], None]
) -> dict[str, QuantizedMatrix]:
    """Quantize one rank's matrices into the checkpoint's folder. `advance` is told of the bytes of values written."""
    held = stage_of(checkpoint.config, conversion.pp, stage)
    shards = {
        name: QuantizedShard(checkpoint, name, conversion.tp, rank, "int4")
        for name, spec in checkpoint.table.items()
        if spec.held_by(held) and spec.quantized and conversion.quantize
    }
    if not shards:
        return {}
    assert conversion.quantize == "int4", NO_INT8
    dtype, stem = DTYPES[conversion.dtype], f"{rank_name(stage, rank)}-{conversion.quantize}"
    # Scales come with the values but are written after them, and those of a large model would not fit in memory.
    with tempfile.TemporaryFile(dir=checkpoint.folder) as spill:
        streams = {name: _values(shard, dtype, spill, advance) for name, shard in shards.items()}
        values = _write(checkpoint.folder / f"{stem}.safetensors", streams)
        spill.seek(0)
        streams = {name: _scales(shard, dtype, spill) for name, shard in shards.items()}
        scales = _write(checkpoint.folder / f"{stem}-scales.safetensors", streams)
    return {name: QuantizedMatrix(shard, values[name], scales[name]) for name, shard in shards.items()}


def _values(
    shard: QuantizedShard, dtype: torch.dtype, spill: IO[bytes], advance: Callable[[int], None]
) -> TensorStream:
    def chunks() -> Iterator[torch.Tensor]:
        for rows in shard.chunks():
            spill.write(rows.scales.to(dtype).contiguous().view(torch.uint8).numpy().data)
            yield (values := pack_int4(rows.values))
            advance(values.nbytes)

    return TensorStream(torch.uint8, (shard.outputs, shard.width // 2), chunks())


def _scales(shard: QuantizedShard, dtype: torch.dtype, spill: IO[bytes]) -> TensorStream:
    def chunks() -> Iterator[torch.Tensor]:
        yield torch.frombuffer(bytearray(spill.read(shard.outputs * shard.groups * dtype.itemsize)), dtype=dtype)

    return TensorStream(dtype, (shard.outputs, shard.groups), chunks())


def _write(path: Path, streams: dict[str, TensorStream]) -> dict[str, ExternalTensor]:
    checksums = write_tensors(path, streams)
    return {name: ExternalTensor(stored, tuple(checksums[name])) for name, stored in read_header(path).items()}


class Verifier:
    """onnxruntime and TensorRT read a piece's files themselves, and would not notice a changed byte."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._headers: dict[str, dict[str, StoredTensor]] = {}

    def checked(self, piece: Subgraph) -> Path:
        """The path of the piece's graph, once it and its weights have matched their checksums."""
        if xxhash.xxh3_64_hexdigest(self._path(piece.file).read_bytes()) != piece.checksum:
            raise MtnlgError(f"{self._folder / piece.file} fails its checksum. {CONVERT_AGAIN}")
        for weight in piece.weights:
            if weight.file not in self._headers:
                self._headers[weight.file] = read_header(self._path(weight.file))
            stored = self._headers[weight.file].get(weight.key)
            blocks = range(-(-stored.size // CHECKSUM_BLOCK_BYTES)) if stored else ()
            if stored is None or tuple(map(stored.checksum, blocks)) != weight.checksums:
                raise MtnlgError(f"{self._folder / weight.file}: {weight.key} fails its checksum. {CONVERT_AGAIN}")
        return self._folder / piece.file

    def _path(self, file: str) -> Path:
        if not (self._folder / file).is_file():
            raise MtnlgError(f"{self._folder / file} is missing. {CONVERT_AGAIN}")
        return self._folder / file
