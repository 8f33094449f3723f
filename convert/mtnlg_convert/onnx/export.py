"""Adds every rank's pieces to a checkpoint that was written in their layout."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.onnx.manifest import PIECES, Conversion, PiecesManifest, rank_name
from mtnlg.onnx.weights import ShardFiles, write_quantized
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg.parallel.layout import stage_of
from mtnlg_convert.onnx.lowering import Lowering


class FakeGroup(SingleRankGroup):
    """Only a rank and a size: enough to trace the model, or to run its ranks in one thread."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size


def export_pieces(checkpoint: Checkpoint, conversion: Conversion, advance: Callable[[int], None]) -> PiecesManifest:
    """The checkpoint's norms must be in fp32, and its other weights in the conversion's type."""
    config, shards, programs = checkpoint.config, ShardFiles(checkpoint), []
    for stage, rank in product(range(conversion.pp), range(conversion.tp)):
        quantized = write_quantized(checkpoint, conversion, stage, rank, advance)
        model_ctx = ModelContext(config, FakeGroup(rank, conversion.tp), device="meta")
        model = Model(model_ctx, stage_of(config, conversion.pp, stage))
        lowering = Lowering(model, conversion.dtype, shards, quantized)
        programs.append(lowering.write(checkpoint.folder, rank_name(stage, rank)))
    manifest = PiecesManifest(conversion=conversion, programs=tuple(programs))
    (checkpoint.folder / PIECES).write_text(manifest.model_dump_json() + "\n", encoding="utf-8")
    return manifest
