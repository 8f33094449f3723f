"""Saves checkpoints in the background: the ranks copy their state to host memory, and a thread writes it."""

from __future__ import annotations

import json
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mtnlg import regions
from mtnlg.checkpoint.manifest import Slice
from mtnlg.checkpoint.runs import step_folder
from mtnlg.checkpoint.writer import Part, finish_checkpoint, owned_pieces, write_shard
from mtnlg.errors import MtnlgError
from mtnlg.files import staging_folder
from mtnlg.tensor_file import TensorStream
from mtnlg.tokenizer import Tokenizer
from mtnlg_train.copies import require_equal_copies
from mtnlg_train.place import NO_TIMEOUT
from mtnlg_train.run_folder import RunFolder, TrainingState
from mtnlg_train.trainer import Trainer


class Saver:
    """One save at a time. All ranks must make it, and call `start`, together."""

    def __init__(self, trainer: Trainer, run: RunFolder, tokenizer: Tokenizer) -> None:
        self._trainer, self._run, self._tokenizer = trainer, run, tokenizer
        # The threads' own group: collectives from two threads on one group would be matched out of order.
        self._writers = dist.new_group(trainer.grid.ranks[:, 0].flatten().tolist(), NO_TIMEOUT, "gloo")
        self._pending: Future[Path] | None = None
        self.seconds = 0.0  # On the leader, how long the last whole save took to write.

    def start(self, state: TrainingState, keep: int | None) -> None:
        """The last save must have been collected. Once this one is whole, all but the newest `keep` are deleted."""
        assert self._pending is None
        grid = self._trainer.grid
        require_equal_copies(grid.gather(self._trainer.digests()))  # Just one copy of each element is saved.
        snapshot = self._snapshot()
        grid.barrier()
        if grid.dp_rank == 0:
            self._pending = _in_background(lambda: self._save(snapshot, state, keep))

    def collect(self, wait: bool) -> Path | None:
        """On the leader, a checkpoint that has become whole since the last call. A failed save raises here."""
        if self._pending is None or not (wait or self._pending.done()):
            return None
        pending, self._pending = self._pending, None
        folder = pending.result()
        return folder if self._trainer.grid.leads else None

    def _snapshot(self) -> dict[Part, torch.Tensor]:
        trainer, grid, snapshot = self._trainer, self._trainer.grid, {}
        for name, piece in owned_pieces(trainer.parts.config, grid.layout, grid.tp_rank, grid.pp_rank, trainer.stages):
            for state, flat in trainer.states.items():
                values = trainer.partition.read(name, flat)[regions.index(piece.local)]  # Data ranks read together.
                if grid.dp_rank == 0:
                    snapshot[Part(name, state, piece.region)] = values.to("cpu", torch.float32, copy=True)
        return snapshot

    def _save(self, snapshot: dict[Part, torch.Tensor], state: TrainingState, keep: int | None) -> Path:
        destination, grid = step_folder(self._run.path, state.step), self._trainer.grid
        began = time.monotonic()
        reports = self._gather(self._write(snapshot, destination, state.step))
        if not grid.leads:
            return destination
        self._run.require_held()
        problem = next((report for report in reports if isinstance(report, str)), None)
        if not problem:
            slices = [Slice.model_validate(item) for report in reports for item in report]
            training = state.model_dump(mode="json")
            try:
                finish_checkpoint(
                    destination, self._trainer.parts.config, grid.layout, slices, self._tokenizer, training
                )
            except OSError as error:
                problem = self._could_not_save(destination, error)
        if problem:
            shutil.rmtree(staging_folder(destination), ignore_errors=True)
            raise MtnlgError(problem)
        self._run.keep_newest(keep)
        self.seconds = time.monotonic() - began
        return destination

    def _write(self, snapshot: dict[Part, torch.Tensor], destination: Path, step: int) -> list[Any] | str:
        """This rank's lines of the manifest, or what went wrong."""
        grid = self._trainer.grid
        try:
            for part, values in snapshot.items():
                if not np.isfinite(values.numpy()).all():  # numpy leaves torch's threads to the training step.
                    return (
                        f"Step {step} was not saved: the {part.state} of {part.name} on rank {grid.rank} is not "
                        "finite. Lower lr, or check the hardware. The same command resumes from the newest checkpoint."
                    )
            streams = {
                part: TensorStream(values.dtype, tuple(values.shape), [values]) for part, values in snapshot.items()
            }
            return [item.model_dump() for item in write_shard(destination, grid.tp_rank, grid.pp_rank, streams)]
        except OSError as error:
            return self._could_not_save(destination, error)
        finally:
            snapshot.clear()

    def _gather(self, value: Any) -> list[Any]:
        """The writers' values, on the leader. They travel as JSON, not as a pickle."""
        data = json.dumps(value).encode()
        size = torch.tensor(len(data))
        dist.all_reduce(size, dist.ReduceOp.MAX, self._writers)
        padded = torch.frombuffer(bytearray(data.ljust(int(size))), dtype=torch.uint8)
        count = dist.get_world_size(self._writers)
        received = [torch.empty_like(padded) for _ in range(count)] if self._trainer.grid.leads else None
        dist.gather(padded, received, dst=0, group=self._writers)
        return [json.loads(item.numpy().tobytes()) for item in received or []]

    def _could_not_save(self, destination: Path, error: OSError) -> str:
        return (
            f"Rank {self._trainer.grid.rank} could not save {destination}: {error.strerror or error}. "
            "Earlier checkpoints are intact; mend that and run the same command."
        )


def _in_background(work: Callable[[], Path]) -> Future[Path]:
    future: Future[Path] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
