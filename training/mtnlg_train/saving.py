"""Saves a trainer's state as a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch

from mtnlg import regions
from mtnlg.checkpoint.manifest import Slice
from mtnlg.checkpoint.writer import Part, finish_checkpoint, owned_pieces, write_shard
from mtnlg.errors import MtnlgError
from mtnlg.sharding import Piece, sharding_table
from mtnlg.tensor_file import TensorStream
from mtnlg.tokenizer import Tokenizer
from mtnlg_train.copies import copied_rows, digests, require_equal_copies, tied_across_stages
from mtnlg_train.run_folder import TrainingState
from mtnlg_train.trainer import Trainer


def save_checkpoint(trainer: Trainer, destination: Path, tokenizer: Tokenizer, state: TrainingState) -> None:
    grid, config = trainer.grid, trainer.parts.config
    _check_copies(trainer)
    try:
        written = grid.gather([item.model_dump() for item in _write_shard(trainer, destination)])
        if grid.leads:
            slices = [Slice.model_validate(item) for items in written for item in items]
            finish_checkpoint(destination, config, grid.layout, slices, tokenizer, state.model_dump(mode="json"))
    except OSError as error:
        raise MtnlgError(
            f"Rank {grid.rank} could not save {destination}: {error.strerror or error}. "
            "Earlier checkpoints are intact; mend that and run the same command."
        ) from error
    grid.barrier()


def _check_copies(trainer: Trainer) -> None:
    """Just one copy of each element is saved, so the others must equal it."""
    parts, layout = trainer.parts, trainer.grid.layout
    found: dict[str, str] = {}
    for name, parameter in trainer.parameters.items():
        found |= digests(parts, name, "working weight", parameter)
        entry = sharding_table(parts.config)[name]
        if copied_rows(parts.config, entry, layout.tp) or tied_across_stages(parts.config, name, layout.pp):
            for state, flat in trainer.states.items():
                found |= digests(parts, name, state, trainer.partition.read(name, flat))
    require_equal_copies(trainer.grid.gather(found))
    trainer.grid.barrier()


def _write_shard(trainer: Trainer, destination: Path) -> list[Slice]:
    grid = trainer.grid

    def collected(name: str, piece: Piece, flat: torch.Tensor) -> Iterator[torch.Tensor]:
        yield trainer.partition.read(name, flat)[regions.index(piece.local)]

    streams = {
        Part(name, state, piece.region): TensorStream(
            torch.float32, regions.shape_of(piece.region), collected(name, piece, flat)
        )
        for name, piece in owned_pieces(trainer.parts.config, grid.layout, grid.tp_rank, grid.pp_rank)
        for state, flat in trainer.states.items()
    }
    if grid.dp_rank == 0:
        return write_shard(destination, grid.tp_rank, grid.pp_rank, streams)
    for stream in streams.values():  # Reading is collective: supply this rank's part, in the writer's order.
        next(iter(stream.chunks))
    return []
