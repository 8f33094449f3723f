"""Trains the quality classifier on a user's good and bad samples."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from mtnlg.errors import MtnlgError
from mtnlg_data.curation.filters.quality import Classifier, Metadata, features
from mtnlg_data.curation.words import Words

_FOLDS = 5
_INVERSE_PENALTY = 10.0

Features = tuple[np.ndarray, np.ndarray]


def choose_samples(texts: Iterable[str], limit: int, seed: int) -> list[Features]:
    """A uniform sample of distinct texts, by highest hash. A duplicate in another fold would inflate the AUC."""
    heap: list[int] = []
    chosen: dict[int, Features] = {}
    for text in texts:
        key = xxhash.xxh3_64_intdigest(text.encode(), seed)
        if key in chosen or (len(heap) == limit and key < heap[0]) or not len(words := Words(text)):
            continue
        buckets, counts = features(words)
        chosen[key] = buckets, counts.astype(np.float32)
        heapq.heappush(heap, key)
        if len(heap) > limit:
            del chosen[heapq.heappop(heap)]
    return [chosen[key] for key in sorted(chosen)]


def train_classifier(good: Sequence[Features], bad: Sequence[Features]) -> Classifier:
    for key, samples in (("good", good), ("bad", bad)):
        if len(samples) < _FOLDS:
            raise MtnlgError(
                f"quality.{key} holds {len(samples)} distinct documents. Give at least {_FOLDS}, and better hundreds."
            )
    rows, labels = [*good, *bad], np.repeat([1, 0], [len(good), len(bad)])
    all_buckets, all_counts = map(np.concatenate, zip(*rows, strict=True))
    buckets = np.flatnonzero(np.bincount(all_buckets)).astype(np.int32)
    columns = np.searchsorted(buckets, all_buckets).astype(np.int32)
    counts = sparse.csr_matrix((all_counts, columns, np.cumsum([0, *(len(row[0]) for row in rows)])))
    scaler = TfidfTransformer(sublinear_tf=True)
    linear = LogisticRegression(
        C=_INVERSE_PENALTY, solver="liblinear", dual=True, class_weight="balanced", max_iter=1000, random_state=0
    )
    model = make_pipeline(scaler, linear)
    with threadpool_limits(1):  # Sums would otherwise depend on the machine's cores.
        held_out = cross_val_predict(model, counts, labels, cv=StratifiedKFold(_FOLDS), method="decision_function")
        model.fit(counts, labels)
        # Regularization pulls scores towards 0.5, but the Pareto rule needs probabilities.
        calibration = LogisticRegression(class_weight="balanced").fit(held_out[:, None], labels)
    slope = max(0.0, float(calibration.coef_[0, 0]))
    metadata = Metadata(
        bias=slope * float(linear.intercept_[0]) + float(calibration.intercept_[0]),
        unseen_rarity=math.log(1 + len(rows)) + 1,
        good=len(good),
        bad=len(bad),
        auc=float(roc_auc_score(labels, held_out)),
    )
    return Classifier(metadata, buckets, (slope * linear.coef_[0]).astype(np.float32), scaler.idf_.astype(np.float32))
