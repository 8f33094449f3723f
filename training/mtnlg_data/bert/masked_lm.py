"""BERT's pre-training samples, made on the fly: next-sentence pairs from a token stream, with whole-word masking."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg.text.bert_inputs import PairFormat
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.bert.sample import BertSample, BertSource, unknown_tokens
from mtnlg_data.gpt_dataset import HoldOut
from mtnlg_data.indexed_dataset import IndexedDataset

FOLLOWS, UNRELATED = 0, 1  # The pair's labels, as in BERT's published weights.
# BERT's probabilities: of a short sample, and that the chosen tokens become [MASK] or a random token.
_SHORT, _MASKED, _REPLACED = 0.1, 0.8, 0.1
_SENTENCE_ENDS = {".", "?", "!", "\N{IDEOGRAPHIC FULL STOP}"}


class _Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        ids = range(tokenizer.vocab_size)
        tokens = list(map(tokenizer.token, ids))
        self.special = np.array([tokenizer.is_special(token_id) for token_id in ids])
        self.ordinary = np.flatnonzero(~self.special)
        self.starts_word = np.array([not token.startswith("##") for token in tokens])
        self.ends_sentence = np.array([token in _SENTENCE_ENDS for token in tokens])


_vocabulary_of = lru_cache(maxsize=1)(_Vocabulary)


class MaskedSource(BertSource):
    """A sample comes from one window of the stream, and each of its texts from one document.

    Saved runs rely on the random stream never changing, so only the generator's plain `random` is used.
    """

    def __init__(
        self,
        dataset: IndexedDataset,
        tokenizer: Tokenizer,
        context: int,
        validation_fraction: float,
        mask_fraction: float,
        pairs: bool,
        spread: bool = True,
    ) -> None:
        self._format = PairFormat(tokenizer, context)
        if tokenizer.mask_id is None:
            raise MtnlgError("Pre-training needs a tokenizer with [MASK], and this one has none. Name another.")
        self._dataset, self.identity, self._vocabulary = dataset, dataset.identity, _vocabulary_of(tokenizer)
        self._tokenizer, self._mask_fraction, self._pairs = tokenizer, mask_fraction, pairs
        self._room = context - 2 - pairs
        # An unrelated text comes from another window on the same side of the split.
        self._split = HoldOut(len(dataset.tokens) // self._room, validation_fraction, spread, fewest=2)
        self.training_windows, self.validation_windows = self._split.training, self._split.validation
        if self.training_windows < (fewest := 2 if validation_fraction < 1 else 0):
            raise MtnlgError(
                f"{dataset.prefix} has {len(dataset.tokens):,} tokens, but a context of {context:,} needs "
                f"{(fewest + self.validation_windows) * self._room:,}. Add text, or shorten the context."
            )

    @property
    def summary(self) -> str:
        return (
            f"{self.training_windows:,} windows to train on and {self.validation_windows:,} held out; "
            f"{unknown_tokens(self._dataset.probe(), self._tokenizer)}"
        )

    def sample(self, window: int, key: int) -> BertSample:
        held = window >= self.training_windows
        random = np.random.Generator(np.random.PCG64(window if held else key))  # Validation ignores the seed.
        side = range(self.training_windows)
        if held:
            side = range(self.training_windows, self.training_windows + self.validation_windows)
        start = self._split.item(window) * self._room
        stop = start + self._room
        if random.random() < _SHORT:
            length = 2 + _below(self._room - 1, random)
            start += _below(self._room - length + 1, random)
            stop = start + length
        tokens, documents = self._read(start, stop)
        cut, at_sentence = self._cut(tokens, documents, random)
        before = tokens[max((begin for begin in documents if begin < cut), default=0) : cut]
        first = self._text(before[self._vocabulary.starts_word[before].argmax() :])
        second, label = self._after(tokens, documents, cut), FOLLOWS
        if self._pairs and random.random() < 0.5:
            other = side[(window - side.start + 1 + _below(len(side) - 1, random)) % len(side)]
            place, is_last = self._split.item(other), other + 1 == side.stop
            runs_on = not is_last and self._split.item(other + 1) == place + 1
            tokens, documents = self._read(place * self._room, (place + 1 + runs_on) * self._room)
            # Before a window of the other side, the cut leaves room for the text, or its length would tell the label.
            latest = self._room if runs_on or is_last else max(2, self._room - len(second) + 1)
            cut, _ = self._cut(tokens[:latest], documents, random, at_sentence)
            second, label = self._after(tokens, documents, cut)[: len(second)], UNRELATED
        pair = self._format.join(first, second) if self._pairs else self._format.join(first + second)
        return self._mask(BertSample(np.array(pair.ids), pair.boundary, (label,) if self._pairs else ()), random)

    def predict(self, window: int, logits: np.ndarray) -> bool:
        return (int(logits.argmax()),) == self.sample(window, 0).target

    def metrics(self, predictions: Sequence[bool]) -> dict[str, float]:
        return {"pair_acc": sum(predictions) / len(predictions)} if predictions else {}

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, list[int]]:
        """Some tokens, and where among them each document but the first begins."""
        tokens = np.asarray(self._dataset.tokens[start:stop], np.int64)
        self._dataset.require_in_vocabulary(tokens, self._tokenizer.vocab_size)
        return tokens, (self._dataset.boundaries(start, stop) - start).tolist()

    def _cut(
        self, tokens: np.ndarray, documents: list[int], random: np.random.Generator, sentences: bool = True
    ) -> tuple[int, bool]:
        """A random sentence start inside a document, and True; failing that, a word start, and False."""
        inside = self._vocabulary.starts_word[tokens] & (tokens != self._tokenizer.eos_id)
        inside[[0, *(begin for begin in documents if begin < len(tokens))]] = False
        words = inside.nonzero()[0]
        opening = words[self._vocabulary.ends_sentence[tokens[words - 1]] & sentences]
        positions = opening if len(opening) else words
        return int(positions[_below(len(positions), random)]) if len(positions) else 1, len(opening) > 0

    def _after(self, tokens: np.ndarray, documents: list[int], cut: int) -> list[int]:
        return self._text(tokens[cut : min((begin for begin in documents if begin > cut), default=len(tokens))])

    def _text(self, tokens: np.ndarray) -> list[int]:
        return tokens[tokens != self._tokenizer.eos_id].tolist()

    def _mask(self, sample: BertSample, random: np.random.Generator) -> BertSample:
        """Masks whole words in a random order, while they fit in `mask_fraction`."""
        ids, vocabulary = sample.ids, self._vocabulary
        special = vocabulary.special[ids]
        edges = np.flatnonzero(vocabulary.starts_word[ids[1:]] | special[:-1]) + 1  # The last is that of [SEP].
        words = np.flatnonzero(~special[edges])
        order = words[random.random(len(words)).argsort(kind="stable")]
        budget = max(1, round(self._mask_fraction * int(np.count_nonzero(~special))))
        chosen: list[int] = []
        for begin, end in zip(edges[order].tolist(), edges[order + 1].tolist(), strict=True):
            if len(chosen) + end - begin <= budget:
                chosen += range(begin, end)
        positions = np.array(sorted(chosen), np.int64)
        originals, (actions, uniforms) = ids[positions], random.random((2, len(positions)))
        others = vocabulary.ordinary[(uniforms * len(vocabulary.ordinary)).astype(int)]
        assert self._tokenizer.mask_id is not None
        ids[positions] = np.where(
            actions < _MASKED, self._tokenizer.mask_id, np.where(actions < _MASKED + _REPLACED, others, originals)
        )
        return sample._replace(masked=positions, originals=originals)


def _below(count: int, random: np.random.Generator) -> int:
    return int(random.random() * count)
