"""A linear classifier over hashed words and word pairs, and the Pareto rule that samples by its score."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import safetensors.numpy
import xxhash
from pydantic import BaseModel, FiniteFloat, ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.utils.validation import describe
from mtnlg_data.curation.words import Words

CLASSIFIER = "classifier.safetensors"
BUCKETS = 1 << 20

_WORDS_READ = 2048
_METADATA_KEY = "mtnlg_quality"
_TENSOR_TYPES = {"buckets": "I32", "weights": "F32", "rarities": "F32"}


class Metadata(BaseModel):
    version: Literal[1] = 1
    bias: FiniteFloat
    unseen_rarity: FiniteFloat
    good: int
    bad: int
    auc: FiniteFloat


def features(words: Words) -> tuple[np.ndarray, np.ndarray]:
    """The buckets of the words and pairs in the middle of a text, and their counts."""
    first = max(0, len(words) - _WORDS_READ) // 2
    last = min(len(words), first + _WORDS_READ)
    pairs = words.runs(slice(first, max(first, last - 1)), slice(first + 2, last + 1))
    return np.unique((np.concatenate([words.hashes[first:last], pairs]) % BUCKETS).astype(np.int32), return_counts=True)


def pareto_keeps(text: str, score: float, alpha: float, seed: int) -> bool:
    """True with probability (2 - score) ** -alpha. Seeded by the text, so duplicates get no extra chances."""
    return bool(xxhash.xxh3_64_intdigest(text.encode(), seed) < 2**64 * (2 - score) ** -alpha)


class Classifier:
    def __init__(self, metadata: Metadata, buckets: np.ndarray, weights: np.ndarray, rarities: np.ndarray) -> None:
        """`weights` and `rarities`, the inverse document frequencies, are those of the `buckets` seen in training."""
        self.metadata = metadata
        self._tensors = {"buckets": buckets, "weights": weights, "rarities": rarities}
        self._table = np.zeros((BUCKETS, 2), np.float32)
        self._table[:, 1] = metadata.unseen_rarity
        self._table[buckets] = np.stack([weights, rarities], axis=1)

    def score(self, words: Words) -> float:
        """The probability that the text is one of the good ones."""
        buckets, counts = features(words)
        weights, rarities = self._table.take(buckets, axis=0).T
        values = (1 + np.log(counts)) * rarities
        logit = (values * weights).sum() / (math.sqrt((values * values).sum()) or 1) + self.metadata.bias
        return 0.5 + 0.5 * math.tanh(logit / 2)

    def save(self, path: Path) -> None:
        path.write_bytes(safetensors.numpy.save(self._tensors, {_METADATA_KEY: self.metadata.model_dump_json()}))

    @classmethod
    def load(cls, path: Path) -> Classifier:
        def unusable(cause: object) -> MtnlgError:
            return MtnlgError(f"{path} is not a usable quality classifier ({cause}). Name a corpus's {CLASSIFIER}.")

        try:
            with safetensors.safe_open(path, "numpy") as file:
                content = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
                if not isinstance(content, dict):
                    raise unusable("it holds other tensors")
                if content.get("version") != 1:
                    raise unusable(f"it has format version {content.get('version')!r:.20}, and this release reads 1")
                metadata = Metadata.model_validate(content)
                for name, kind in _TENSOR_TYPES.items():
                    stored = file.get_slice(name)
                    if stored.get_dtype() != kind or len(stored.get_shape()) != 1 or stored.get_shape()[0] > BUCKETS:
                        raise unusable(f"its {name} have the wrong type or shape")
                buckets, weights, rarities = map(file.get_tensor, _TENSOR_TYPES)
        except ValidationError as error:
            raise unusable(describe(error)) from None
        except (safetensors.SafetensorError, ValueError, RecursionError) as error:
            raise unusable(error) from None
        if not len(buckets) == len(weights) == len(rarities) or ((buckets < 0) | (buckets >= BUCKETS)).any():
            raise unusable("its buckets do not match its weights")
        if not (np.isfinite(weights).all() and np.isfinite(rarities).all() and abs(metadata.unseen_rarity) < BUCKETS):
            raise unusable("some of its numbers are out of range")
        return cls(metadata, buckets, weights, rarities)
