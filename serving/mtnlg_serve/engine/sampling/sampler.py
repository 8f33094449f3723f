"""Chooses tokens by Gumbel-max, and gives their logprobs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mtnlg_serve.backends.base import MassQuery, MassResult, SampleQuery, SampleResult
from mtnlg_serve.engine.messages import Logprob
from mtnlg_serve.engine.sampling.penalties import penalize
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.sequence import Sequence

_NO_FLOOR = -math.inf


class Pick(NamedTuple):
    """A row of logits from which a sequence draws a token, supposing that `depth` of its draft tokens hold."""

    row: int
    sequence: Sequence
    depth: int


def draw_for(row: int, sequence: Sequence, depth: int) -> SampleQuery:
    temperature = sequence.temperature
    return SampleQuery(row, temperature, sequence.key(len(sequence.tokens) + depth) if temperature else 0, _NO_FLOOR)


def sample(logits: ShardedLogits, picks: list[Pick]) -> list[int]:
    """A token for each pick; -1 where the logits are not finite."""
    penalized = [pick for pick in picks if pick.sequence.penalized]
    applied = penalize(logits, penalized) if penalized else None
    draws = [draw_for(*pick) for pick in picks]
    chosen = logits.best(draws)
    if truncated := [place for place, pick in enumerate(picks) if pick.sequence.truncated]:
        _redraw_outsiders(logits, picks, draws, chosen, truncated)
    if applied:
        applied.undo()  # Logprobs are the model's own.
    return [best.token if best.logit < math.inf else -1 for best in chosen]


def _redraw_outsiders(
    logits: ShardedLogits, picks: list[Pick], draws: list[SampleQuery], chosen: list[SampleResult], doubtful: list[int]
) -> None:
    """Apply top-k, top-p and min-p without sorting.

    Each keeps the logits above some bound, so a draw that falls outside rules out all below it too. Drawing again
    above it, with the same noise, ends at the best-scoring token inside: an exact sample of the truncated row.
    """
    while doubtful := [place for place in doubtful if chosen[place].token >= 0]:
        masses = logits.mass([MassQuery(draws[at].row, draws[at].temperature, chosen[at].logit) for at in doubtful])
        doubtful = [
            at
            for at, mass in zip(doubtful, masses, strict=True)
            if mass.count_above and not _is_inside(logits, picks[at], chosen[at].logit, mass)
        ]
        if doubtful:
            again = logits.best([draws[at]._replace(floor=chosen[at].logit) for at in doubtful])
            for at, best in zip(doubtful, again, strict=True):
                chosen[at] = best


def _is_inside(logits: ShardedLogits, pick: Pick, logit: float, mass: MassResult) -> bool:
    sampling, temperature = pick.sequence.sampling, pick.sequence.temperature
    top_k, top_p, own = sampling.top_k, sampling.top_p, math.exp((logit - mass.top) / temperature)
    if own < sampling.min_p or 0 < top_k <= mass.count_above or (top_p < 1 and mass.above >= top_p * mass.total):
        return False
    # As in transformers, top-p is a share of what top-k leaves. Often this token and those above it settle that.
    if top_p == 1 or top_k <= 0 or mass.above < top_p * (mass.above + own):
        return True
    return bool(mass.above < top_p * np.exp((logits.highest(pick.row, top_k) - mass.top) / temperature).sum())


def logprobs(logits: ShardedLogits, wanted: list[tuple[int, int, int]]) -> list[Logprob]:
    """For each (row, token, number of alternatives). NaN where the logits are not finite."""
    rows, tokens, counts = zip(*wanted, strict=True)
    masses = logits.mass([MassQuery(row, 1.0, math.inf) for row in rows])
    tops = logits.top(rows, counts) if any(counts) else [[] for _ in rows]
    found = []
    for mass, logit, top in zip(masses, logits.at(rows, tokens), tops, strict=True):
        normalizer = mass.top + math.log(mass.total) if mass.total > 0 else math.nan
        found.append((logit - normalizer, [(token, other - normalizer) for token, other in top]))
    return found
