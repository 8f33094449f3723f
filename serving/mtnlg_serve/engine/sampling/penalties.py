"""Repetition, presence and frequency penalties and logit bias, for a whole step in a few array operations."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterable

import numpy as np
import torch

from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits, beside
from mtnlg_serve.engine.sequence import Sequence

_MAX_SPARSE_BIAS = 256  # A larger logit bias is added as a whole row, which the sequences of a call share.


class Penalties:
    """One sequence's changes to this rank's logits: `logit / scale` (times, if negative) `+ offset` at each column."""

    def __init__(self, sequence: Sequence, ids: range) -> None:
        self._sampling = sampling = sequence.sampling
        self._ids = ids
        self._generated: set[int] = set()
        self.seen = sequence.prompt_length
        self.has_dense_bias = len(sampling.logit_bias) > _MAX_SPARSE_BIAS
        changed = set() if self.has_dense_bias else set(sampling.logit_bias)
        repeated = set(sequence.tokens[: self.seen]) if sampling.repetition_penalty != 1 else set()
        tokens = [token for token in changed | repeated if token in ids]
        self._slots = {token: slot for slot, token in enumerate(tokens)}
        self.columns = array("q", [token - ids.start for token in tokens])
        self.scales = array("f", [sampling.repetition_penalty if token in repeated else 1.0 for token in tokens])
        self.offsets = array("f", [sampling.logit_bias.get(token, 0.0) for token in tokens])

    def add(self, generated: list[int]) -> None:
        sampling = self._sampling
        self.seen += len(generated)
        for token in generated:
            if token in self._ids:
                if (slot := self._slots.setdefault(token, len(self.columns))) == len(self.columns):
                    self.columns.append(token - self._ids.start)
                    self.scales.append(1.0)
                    self.offsets.append(sampling.logit_bias.get(token, 0.0))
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


def penalize(logits: ShardedLogits, sample_rows: Iterable[tuple[int, Sequence, int]]) -> None:
    """Apply the penalties in place, for each (row, sequence, number of draft tokens before it).

    A step leaves none of numpy's code in the CPU's caches, so each kind of call that is saved here counts.
    """
    rows, columns, scales, offsets = array("q"), array("q"), array("f"), array("f")
    biased, is_scaled = [], False
    for row, sequence, depth in sample_rows:
        penalties = sequence.penalties = sequence.penalties or Penalties(sequence, logits.ids)
        penalties.add(sequence.tokens[penalties.seen :])
        if depth:
            penalties = penalties.after(sequence.draft_tokens[:depth])
        if penalties.has_dense_bias:
            biased.append((row, sequence.sampling.bias_by_id))
        is_scaled |= sequence.sampling.repetition_penalty != 1
        rows += array("q", (row,)) * len(penalties.columns)
        columns += penalties.columns
        scales += penalties.scales
        offsets += penalties.offsets
    if not (rows or biased):
        return
    values = logits.local()
    index = beside(values, rows), beside(values, columns)
    changed = values[index]
    if is_scaled:
        scale, where = beside(values, scales), torch.where if isinstance(values, torch.Tensor) else np.where
        changed = where(changed > 0, changed / scale, changed * scale)
    changed += beside(values, offsets)
    distinct = {id(bias): bias for _, bias in biased}
    shards = {key: beside(values, bias)[logits.ids.start : logits.ids.stop] for key, bias in distinct.items()}
    for row, bias in biased:
        values[row, : len(shards[id(bias)])] += shards[id(bias)]
    values[index] = changed  # Their offsets hold their bias.
