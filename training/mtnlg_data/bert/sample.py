"""An encoder's samples: one text or two, at their own length, with what is to be learned from them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.gpt_dataset import Source
from mtnlg_data.tokenizing import count_unknown, unknown_doubt

_NOTHING = np.zeros(0, np.int64)


class BertSample(NamedTuple):
    ids: np.ndarray
    boundary: int  # Where the second segment starts.
    target: tuple[float, ...] = ()  # A label's place, a score, or an answer's first and last token. Empty for none.
    masked: np.ndarray = _NOTHING  # The places whose tokens are to be guessed.
    originals: np.ndarray = _NOTHING  # The tokens that stood there.


class BertSource(Source, ABC):
    @abstractmethod
    def passage(self, window: int, key: int) -> BertSample:
        """Whatever is random in a training sample follows from `key`."""

    @abstractmethod
    def verdict(self, window: int, logits: np.ndarray) -> Any:
        """The little that `metrics` needs of the model's output for a held-out sample, as JSON."""

    @abstractmethod
    def metrics(self, verdicts: Sequence[Any]) -> dict[str, float]: ...


def unknown_tokens(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    share = count_unknown(ids, tokenizer) / len(ids)
    return f"{share:.2%} of the tokens unknown{unknown_doubt(share)}"
