"""The metrics of GLUE and SQuAD, for the trainer's log and for mtnlg-eval."""

from __future__ import annotations

import math
import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def usual_metrics(labels: int) -> tuple[str, str]:
    """Those of `label_metrics` that are shown for a task with none of its own."""
    return ("pearson", "spearman") if labels == 1 else ("acc", "f1" if labels == 2 else "macro_f1")


def label_metrics(predicted: Sequence[float], expected: Sequence[float], labels: int) -> dict[str, float]:
    """From places among `labels` labels, or from scores if there is one. Of two labels, F1 is that of the second."""
    given, wanted = np.asarray(predicted), np.asarray(expected)
    if labels == 1:
        return {"pearson": _correlation(given, wanted), "spearman": _correlation(_ranks(given), _ranks(wanted))}
    hits, guesses, truths = (
        np.bincount(x.astype(int), minlength=labels).astype(float) for x in (given[given == wanted], given, wanted)
    )
    f1 = 2 * hits / np.maximum(guesses + truths, 1)
    count = len(wanted)
    spread = math.sqrt((count**2 - guesses @ guesses) * (count**2 - truths @ truths))
    return {
        "acc": float(hits.sum() / count),
        **({"f1": float(f1[1])} if labels == 2 else {"macro_f1": float(f1[guesses + truths > 0].mean())}),
        "matthews": float((hits.sum() * count - guesses @ truths) / spread) if spread else 0.0,
    }


def squad_metrics(answer: str, expected: Sequence[str]) -> dict[str, float]:
    """Against the nearest of the expected answers."""
    given, wanted = _words(answer), list(map(_words, expected))
    return {"exact_match": float(given in wanted), "f1": max(_overlap(given, each) for each in wanted)}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 if either never varies."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: np.ndarray = (counts.cumsum() - (counts - 1) / 2)[places]
    return ranks


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(given: list[str], wanted: list[str]) -> float:
    return 2 * (Counter(given) & Counter(wanted)).total() / max(len(given) + len(wanted), 1)
