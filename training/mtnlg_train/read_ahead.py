"""Reads the next step's samples during this one, between micro-batches, while a GPU works through its queue.

A thread would not do better: it would take Python's lock from the code that keeps that queue full.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mtnlg.errors import MtnlgError
from mtnlg_data.blend import Blend, SampleId
from mtnlg_train.layers.microbatch import MicroBatch, joined, read_samples


class ReadAhead:
    """A guess that `blend`'s next batch has `size` samples. It reads from a fork, so a save sees nothing of it.

    `local` picks this data rank's samples, and `stride` samples give each data rank a micro-batch.
    """

    def __init__(
        self, blend: Blend, size: int, stride: int, local: Callable[[Sequence[SampleId]], Sequence[SampleId]]
    ) -> None:
        self._guess, self._fork = (blend.state(), size), blend.fork()
        self._left, self._stride, self._local, self._failed = size, stride, local, False
        self._parts: list[MicroBatch] = []

    def read_some(self) -> None:
        try:
            if self._left and not self._failed:
                self._read(min(self._left, self._stride))
        except (MtnlgError, OSError):  # It is the next step's to raise: this one must still be logged and saved.
            self._failed = True

    def take(self, blend: Blend, size: int) -> MicroBatch:
        """This rank's share of the next batch, whether or not the guess was right. It moves `blend` on."""
        if self._failed or not self._parts or self._guess != (blend.state(), size):
            return read_samples(blend, self._local(blend.next_batch(size)))
        if self._left:
            self._read(self._left)
        blend.restore(self._fork.state())
        return joined(self._parts)

    def _read(self, count: int) -> None:
        self._parts.append(read_samples(self._fork, self._local(self._fork.next_batch(count))))
        self._left -= count
