"""Repetition, presence and frequency penalties and logit bias, for a whole step in a few array operations."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from operator import setitem
from typing import Any

import numpy as np
import torch

from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.sequence import Sequence


class Penalties:
    """One sequence's changes to this rank's logits: `logit / scale` (times, if negative) `+ offset` at each column."""

    def __init__(self, sequence: Sequence, ids: range) -> None:
        self._sampling, self._ids = sequence.sampling, ids
        self._slots: dict[int, int] = {}
        self._generated: set[int] = set()
        self.columns, self.scales, self.offsets = array("q"), array("f"), array("f")
        self.seen = sequence.prompt_length
        for token, bias in self._sampling.logit_bias.items():
            if token in ids:
                self.offsets[self._slot(token)] = bias
        if self._sampling.repetition_penalty != 1:
            for token in set(sequence.tokens[: self.seen]):
                if token in ids:
                    self.scales[self._slot(token)] = self._sampling.repetition_penalty

    def add(self, generated: list[int]) -> None:
        sampling = self._sampling
        self.seen += len(generated)
        for token in generated:
            if token in self._ids:
                slot = self._slot(token)
                self.offsets[slot] -= sampling.frequency_penalty
                if token not in self._generated:
                    self._generated.add(token)
                    self.offsets[slot] -= sampling.presence_penalty
                    self.scales[slot] = sampling.repetition_penalty

    def after(self, draft_tokens: list[int]) -> Penalties:
        """As they would be if `draft_tokens` were accepted."""
        other = copy.copy(self)
        other._slots, other._generated = self._slots.copy(), self._generated.copy()
        other.columns, other.scales, other.offsets = self.columns[:], self.scales[:], self.offsets[:]
        other.add(draft_tokens)
        return other

    def _slot(self, token: int) -> int:
        slot = self._slots.setdefault(token, len(self.columns))
        if slot == len(self.columns):
            self.columns.append(token - self._ids.start)
            self.scales.append(1.0)
            self.offsets.append(0.0)
        return slot


def penalize(logits: ShardedLogits, sample_rows: Iterable[tuple[int, Sequence, int]]) -> Callable[[], None] | None:
    """Apply the penalties in place, for each (row, sequence, number of draft tokens before it). Returns the undo."""
    rows, columns, scales, offsets = array("q"), array("q"), array("f"), array("f")
    for row, sequence, depth in sample_rows:
        penalties = sequence.penalties = sequence.penalties or Penalties(sequence, logits.ids)
        penalties.add(sequence.tokens[penalties.seen :])
        if depth:
            penalties = penalties.after(sequence.draft_tokens[:depth])
        rows += array("q", (row,)) * len(penalties.columns)
        columns += penalties.columns
        scales += penalties.scales
        offsets += penalties.offsets
    if not rows:
        return None
    values = logits.local()
    parts: list[Any] = [np.asarray(part) for part in (rows, columns, scales, offsets)]
    where: Any = np.where
    if isinstance(values, torch.Tensor):
        parts, where = [torch.from_numpy(part).to(values.device) for part in parts], torch.where
    index, scale, offset = (parts[0], parts[1]), parts[2], parts[3]
    before = values[index]
    values[index] = where(before > 0, before / scale, before * scale) + offset
    return partial(setitem, values, index, before)
