"""Measures what speculation costs, in units of the time that a plain decode step (no drafts) spends on a sequence."""

from __future__ import annotations

from collections import deque
from statistics import median_low
from typing import NamedTuple

from mtnlg.parallel.groups import TensorGroup
from mtnlg_serve.engine.sampling.sharded_logits import gather
from mtnlg_serve.engine.step_budget import TOKENS_PER_READ

_STEPS_BETWEEN_UPDATES = 4
_STEPS_BETWEEN_PLAIN_ONES = 64  # A plain step takes longer as the context grows.
_LEARNING_RATE = 0.15
_DECAY = 0.002  # A cost that is no longer measured drifts back to its prior, and so gets tried again.


class Timing(NamedTuple):
    """One step in which every sequence was decoding."""

    sequences: int
    drafted: int
    rounds: int  # Of the draft model.
    catch_up_seconds: float
    draft_seconds: float
    step_seconds: float


class CostModel:
    def __init__(self, group: TensorGroup) -> None:
        self._group = group
        self._unsynced: list[Timing] = []
        self._plain: deque[float] = deque(maxlen=3)  # The latest plain steps with `_sequences` sequences.
        self._sequences = 0
        self._steps_since_plain = 0
        self._token_costs: dict[int, float] = {}  # By the batch size's bit length.
        self.round_cost = 0.2  # Of proposing one token with the draft model.
        self.drafting_seconds = 0.0  # All that the draft model has cost, including verification.
        self.decoding_seconds = 0.0

    def token_cost(self, sequences: int) -> float:
        """Of verifying one draft token, which pays off if its acceptance probability is higher."""
        return self._token_costs.get(sequences.bit_length()) or _prior_cost(sequences)

    def needs_plain_step(self, sequences: int) -> bool:
        return self._steps_since_plain >= _STEPS_BETWEEN_PLAIN_ONES or not self._has_baseline(sequences)

    def _has_baseline(self, sequences: int) -> bool:
        return len(self._plain) > 0 and abs(sequences - self._sequences) <= self._sequences // 4

    def record(self, timing: Timing) -> None:
        self._unsynced.append(timing)
        self._steps_since_plain = self._steps_since_plain + 1 if timing.drafted else 0
        if len(self._unsynced) >= _STEPS_BETWEEN_UPDATES or timing.rounds or not self._has_baseline(timing.sequences):
            # All ranks must schedule the same steps, so all use rank 0's timings.
            for mine, by_rank in zip(self._unsynced, gather(self._group, self._unsynced), strict=True):
                self._learn(Timing(mine.sequences, mine.drafted, mine.rounds, *by_rank[0][3:]))
            self._unsynced.clear()

    def _learn(self, timing: Timing) -> None:
        sequences, cost = timing.sequences, self.token_cost(timing.sequences)
        self.decoding_seconds += timing.step_seconds
        self.drafting_seconds += timing.catch_up_seconds
        if not timing.drafted:
            if not self._has_baseline(sequences):
                self._plain.clear()
                self._sequences = sequences
            self._plain.append(timing.step_seconds)
            cost += _DECAY * (_prior_cost(sequences) - cost)
        elif self._plain:
            plain = max(median_low(self._plain), 1e-9)
            extra = timing.step_seconds - plain
            # Bounded, so that a stall of the machine is not taken for a cost.
            cost += _LEARNING_RATE * (min(max(extra / plain * sequences / timing.drafted, 0.01), 2 * cost + 0.2) - cost)
            if timing.rounds:
                self.drafting_seconds += timing.draft_seconds + max(extra, 0)
                measured = min(timing.draft_seconds / timing.rounds / plain, 2 * self.round_cost + 0.2)
                self.round_cost += _LEARNING_RATE * (measured - self.round_cost)
        self._token_costs[sequences.bit_length()] = cost


def _prior_cost(sequences: int) -> float:
    return sequences / (sequences + TOKENS_PER_READ)
