"""The metrics of GLUE and SQuAD, for the trainer's log and for mtnlg-eval."""

from __future__ import annotations

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def usual_metrics(labels: int) -> tuple[str, str]:
    """The metrics shown by default for a task with this many labels."""
    return ("pearson", "spearman") if labels == 1 else ("acc", "f1" if labels == 2 else "macro_f1")


def label_metrics(predicted: Sequence[float], expected: Sequence[float], labels: int) -> dict[str, float]:
    """Takes label indices, or scores if `labels` is 1. With two labels, the second is the positive class."""
    given, gold = np.asarray(predicted), np.asarray(expected)
    if labels == 1:
        return {"pearson": _correlation(given, gold), "spearman": _correlation(_ranks(given), _ranks(gold))}
    hits, predictions, truths = (
        np.bincount(x.astype(int), minlength=labels).astype(float) for x in (given[given == gold], given, gold)
    )
    f1 = 2 * hits / np.maximum(predictions + truths, 1)
    count = len(gold)
    spread = math.sqrt((count**2 - predictions @ predictions) * (count**2 - truths @ truths))
    return {
        "acc": float(hits.sum() / count),
        **({"f1": float(f1[1])} if labels == 2 else {"macro_f1": float(f1[predictions + truths > 0].mean())}),
        "matthews": float((hits.sum() * count - predictions @ truths) / spread) if spread else 0.0,
    }


def squad_metrics(answer: str, expected: Sequence[str]) -> dict[str, float]:
    """Exact match and F1, each against the best of the expected answers."""
    given, gold = _words(answer), list(map(_words, expected))
    return {"exact_match": float(given in gold), "f1": max(_overlap(given, each) for each in gold)}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 if either never varies."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[indices]


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text)  # A file may spell an accent otherwise than the model does.
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(given: list[str], gold: list[str]) -> float:
    return 2 * (Counter(given) & Counter(gold)).total() / max(len(given) + len(gold), 1)
