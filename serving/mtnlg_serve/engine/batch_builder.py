"""Turns the scheduler's batch into a forward pass, and says what each row of its logits is for."""

from __future__ import annotations

from typing import NamedTuple

from mtnlg_serve.backends.base import ForwardBatch, ScheduledSeq
from mtnlg_serve.engine.sampling.sampler import Pick
from mtnlg_serve.engine.sequence import Sequence


class Plan(NamedTuple):
    batch: list[Sequence]
    step: ForwardBatch
    picks: list[Pick]  # The rows to sample from.
    scored: list[tuple[int, Sequence, int]]  # Each (row, sequence, prompt token) to score.


def build_batch(batch: list[Sequence]) -> Plan:
    tokens: list[int] = []
    rows: list[int] = []
    seqs, picks, scored = [], [], []
    for sequence in batch:
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + sequence.num_scheduled_tokens
        shift = len(tokens) - start - 1  # From a position to the index of the token that predicts it.
        tokens += (0,) if sequence.awaited else sequence.tokens[start:end]
        if sequence.scored < sequence.prompt_length:
            for position in range(sequence.scored, min(end + 1, sequence.prompt_length)):
                scored.append((len(rows), sequence, sequence.tokens[position]))
                rows.append(shift + position)
        if end >= len(sequence.tokens):
            tokens += sequence.draft
            for depth in range(len(sequence.draft) + 1):
                picks.append(Pick(len(rows), sequence, depth))
                rows.append(shift + end + depth)
        seqs.append(ScheduledSeq(start, sequence.num_scheduled_tokens + len(sequence.draft), sequence.block_table))
    return Plan(batch, ForwardBatch(tokens, seqs, rows), picks, scored)
