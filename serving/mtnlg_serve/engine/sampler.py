"""Chooses tokens by Gumbel-max, and gives their logprobs."""

from __future__ import annotations

import math
from typing import NamedTuple

from mtnlg_serve.backends.base import Best, Cut, Draw, Mass
from mtnlg_serve.engine.messages import Logprob
from mtnlg_serve.engine.penalties import penalize
from mtnlg_serve.engine.sequence import Sequence
from mtnlg_serve.engine.vocabulary import WholeLogits

_NO_FLOOR = -math.inf


class Pick(NamedTuple):
    """A row of logits from which a sequence draws a token, supposing that `depth` of its draft tokens hold."""

    row: int
    sequence: Sequence
    depth: int


def draw_for(row: int, sequence: Sequence, depth: int) -> Draw:
    temperature = sequence.temperature
    return Draw(row, temperature, sequence.key(len(sequence.tokens) + depth) if temperature else 0, _NO_FLOOR)


def sample(logits: WholeLogits, picks: list[Pick]) -> list[int]:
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
    logits: WholeLogits, picks: list[Pick], draws: list[Draw], chosen: list[Best], doubtful: list[int]
) -> None:
    """Apply top-k, top-p and min-p without sorting.

    Each keeps the logits above some bound, so a draw that falls outside rules out all below it too. Drawing again
    above it, with the same noise, ends at the best-scoring token inside: an exact sample of the truncated row.
    """
    totals = _top_k_totals(logits, picks, doubtful)
    while doubtful := [place for place in doubtful if chosen[place].token >= 0]:
        masses = logits.mass([Cut(draws[at].row, draws[at].temperature, chosen[at].logit) for at in doubtful])
        doubtful = [
            at
            for at, mass in zip(doubtful, masses, strict=True)
            if not _is_inside(picks[at].sequence, chosen[at].logit, mass, totals.get(at, mass.total))
        ]
        if doubtful:
            again = logits.best([draws[at]._replace(floor=chosen[at].logit) for at in doubtful])
            for at, best in zip(doubtful, again, strict=True):
                chosen[at] = best


def _is_inside(sequence: Sequence, logit: float, mass: Mass, total: float) -> bool:
    sampling = sequence.sampling
    return not mass.count_above or (
        (sampling.top_k <= 0 or mass.count_above < sampling.top_k)
        and (sampling.top_p == 1 or mass.above < sampling.top_p * total)
        and math.exp((logit - mass.top) / sequence.temperature) >= sampling.min_p
    )


def _top_k_totals(logits: WholeLogits, picks: list[Pick], places: list[int]) -> dict[int, float]:
    """Where both apply, top-p is a share of what top-k leaves, as in transformers."""
    both = [at for at in places if picks[at].sequence.sampling.top_k > 0 and picks[at].sequence.sampling.top_p < 1]
    if not both:
        return {}
    tops = logits.top([picks[at].row for at in both], [picks[at].sequence.sampling.top_k for at in both])
    return {
        at: sum(math.exp(min(logit - top[0][1], 0) / picks[at].sequence.temperature) for _, logit in top)
        for at, top in zip(both, tops, strict=True)
    }


def logprobs(logits: WholeLogits, wanted: list[tuple[int, int, int]]) -> list[Logprob]:
    """For each (row, token, number of alternatives). NaN where the logits are not finite."""
    rows, tokens, counts = zip(*wanted, strict=True)
    masses = logits.mass([Cut(row, 1.0, math.inf) for row in rows])
    tops = logits.top(rows, counts) if any(counts) else [[] for _ in rows]
    found = []
    for mass, logit, top in zip(masses, logits.at(rows, tokens), tops, strict=True):
        normalizer = mass.top + math.log(mass.total) if mass.total > 0 else math.nan
        found.append((logit - normalizer, [(token, other - normalizer) for token, other in top]))
    return found
