"""Checks a source against whatever checksums its format has."""

from __future__ import annotations

import math

from rich.progress import Progress

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.onnx.manifest import PIECES, read_pieces
from mtnlg.onnx.weights import Verifier
from mtnlg.weights.mapped import MappedWeights
from mtnlg.weights.safetensors_io import RAW_DTYPES
from mtnlg.weights.torch_file.reader import check_crc


def check_slices(checkpoint: Checkpoint, progress: Progress) -> str:
    """Verify a checkpoint of ours, and return a summary."""
    slices = checkpoint.manifest.slices
    sizes = [math.prod(shape) * RAW_DTYPES[dtype].itemsize for dtype, shape in (item.in_file for item in slices)]
    task = progress.add_task("Checking", total=sum(sizes))
    for index, size in enumerate(sizes):
        checkpoint.verify(index, len(slices))
        progress.advance(task, size)
    found = f"all {sum(len(item.checksums) for item in slices):,} match (XXH3-64)"
    if not (checkpoint.folder / PIECES).is_file():
        return found
    verifier = Verifier(checkpoint.folder)
    pieces = [verifier.checked(piece) for part in read_pieces(checkpoint.folder).programs for piece in part.pieces]
    return f"{found}, as do those of {len(pieces):,} ONNX pieces"


def check_crcs(weights: MappedWeights, progress: Progress) -> str:
    """Verify another format's files, and return a summary. Only torch's zip archives have checksums."""
    tensors = (stored for boxes in weights.stored_boxes.values() for _, stored in boxes)
    records = {(x.path, x.record): x for x in tensors if x.record and x.record.crc is not None}  # Each one once.
    if not records:
        return "none in these files; every tensor is there, at its size"
    task = progress.add_task("Checking", total=sum(record.size for _, record in records))
    for (_, record), tensor in records.items():
        check_crc(tensor, record)
        progress.advance(task, record.size)
    return f"all {len(records):,} of the weights match (CRC-32)"
