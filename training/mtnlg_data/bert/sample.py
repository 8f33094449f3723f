"""An encoder's sample (one or two unpadded segments, with a target), and the interface of its sources."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.gpt_dataset import Source
from mtnlg_data.tokenizing import count_unknown, unknown_warning

_NOTHING = np.zeros(0, np.int64)
NO_TAG = -100  # torch's cross-entropy leaves it out.


class BertSample(NamedTuple):
    ids: np.ndarray
    boundary: int  # Where the second segment starts.
    target: tuple[float, ...] = ()  # A label's index, a score, or an answer's first and last token. Empty for none.
    masked: np.ndarray = _NOTHING  # The positions that masked LM predicts.
    originals: np.ndarray = _NOTHING  # The original tokens at those positions.
    tags: np.ndarray = _NOTHING  # In token classification, each token's label or NO_TAG, in place of `target`.

    @property
    def scored(self) -> int:
        """How many terms it adds to its task's loss."""
        return int(np.count_nonzero(self.tags != NO_TAG)) + bool(self.target)


class BertSource(Source, ABC):
    @abstractmethod
    def sample(self, window: int, key: int) -> BertSample:
        """A sample. `key` seeds whatever is random in it."""

    @abstractmethod
    def predict(self, window: int, logits: np.ndarray) -> Any:
        """The prediction for a held-out sample, reduced to the JSON value that `metrics` needs."""

    @abstractmethod
    def metrics(self, predictions: Sequence[Any]) -> dict[str, float]: ...


def unknown_tokens(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    share = count_unknown(ids, tokenizer) / len(ids)
    return f"{share:.2%} of the tokens unknown{unknown_warning(share)}"
