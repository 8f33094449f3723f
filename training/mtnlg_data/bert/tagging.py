"""Token classification's samples: windows of a text, with a label for every token."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg.text.bert_inputs import PairFormat
from mtnlg.text.entities import OUTSIDE, TagWindow, Token, tag_windows, usual_aggregation, word_tags
from mtnlg_data.bert.finetuning import SupervisedSource
from mtnlg_data.bert.sample import NO_TAG, BertSample
from mtnlg_data.bert.tagged import Span, Tagged, entities_of

_Prediction = tuple[int, list[tuple[int, int, int]]]  # A window's number, and each of its words' label and span.


def tag_labels(examples: Sequence[Tagged], prefixed: bool) -> tuple[str, ...]:
    """In IOB2, if they mark entities."""
    if not prefixed:
        return tuple(sorted({tag for example in examples for _, _, tag in example.spans}))
    kinds = sorted({kind for example in examples for _, _, kind in entities_of(example)})
    return OUTSIDE, *(f"{place}-{kind}" for kind in kinds for place in "BI")


class TagSource(SupervisedSource):
    """Every piece of a word is trained, so the model suits each way of grouping them. An entity's later ones are I."""

    def __init__(
        self,
        pair_format: PairFormat,
        training: list[Tagged],
        validation: list[Tagged],
        labels: tuple[str, ...],
        prefixed: bool,
    ) -> None:
        self._format, self._labels, self._prefixed = pair_format, labels, prefixed
        self._indices = {label: index for index, label in enumerate(labels)}
        samples = [self._sample(each, window) for each in training for window in tag_windows(pair_format, each.text)]
        if not samples:
            raise MtnlgError("the texts have no tokens. Give examples with words.")
        self._held_out, self.validation_examples = validation, len(validation)
        self._windows = [(n, x) for n, each in enumerate(validation) for x in tag_windows(pair_format, each.text)]
        super().__init__(pair_format, samples, [self._sample(validation[n], window) for n, window in self._windows])
        counts = Counter(kind for each in training for _, _, kind in self._spans(each))
        self.summary = (
            f"{len(training):,} texts in {len(samples):,} windows to train on, and {len(validation):,} in "
            f"{len(self._windows):,} to validate on; {self._unknown}; {'entities' if prefixed else 'tags'}: "
            + ", ".join(f"{kind!r} ({count:,})" for kind, count in sorted(counts.items()))
        )

    def predict(self, window: int, logits: np.ndarray) -> _Prediction:
        """Where the data has words, each gets its first token's label, as is usual. Otherwise, as the server does."""
        number, (tokens, own) = self._windows[window - self.training_windows]
        example, tokens, logits = self._held_out[number], tokens[own], logits[1:][own]
        found = word_tags(tokens, logits, "simple" if example.by_word else usual_aggregation(self._format.tokenizer))
        return window - self.training_windows, [(label, start, end) for label, start, end, _ in found]

    def metrics(self, predictions: Sequence[_Prediction]) -> dict[str, float]:
        """As CoNLL's: an entity counts only with exactly the right span and kind."""
        by_example: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for window, tags in sorted(predictions):
            by_example[self._windows[window][0]] += tags
        hits = given = expected = 0
        for number, example in enumerate(self._held_out):
            found, gold = set(self._predicted(example, by_example[number])), set(self._spans(example))
            hits, given, expected = hits + len(found & gold), given + len(found), expected + len(gold)
        if not self._prefixed:
            return {"acc": hits / max(expected, 1)}
        return {
            "f1": 2 * hits / max(given + expected, 1),
            "precision": hits / max(given, 1),
            "recall": hits / max(expected, 1),
        }

    def _spans(self, example: Tagged) -> list[Span]:
        return entities_of(example) if self._prefixed else example.spans

    def _predicted(self, example: Tagged, tags: list[tuple[int, int, int]]) -> list[Span]:
        named = [(start, end, self._labels[label]) for label, start, end in tags]
        if not example.by_word:
            return entities_of(Tagged(example.text, named, by_word=True))
        firsts: dict[int, Span] = {}
        for word, (_, _, label) in zip(_holders(example.spans, [span[:2] for span in named]), named, strict=True):
            if word is not None:
                firsts.setdefault(word, (*example.spans[word][:2], label))
        return self._spans(example._replace(spans=list(firsts.values())))

    def _sample(self, example: Tagged, window: TagWindow) -> BertSample:
        spans, tokens = self._spans(example), window.tokens
        tags, before = [NO_TAG], None
        for token, at in zip(tokens, _holders(spans, [(x.start, x.end) for x in tokens]), strict=True):
            tags.append(self._index(token, None if at is None else spans[at], continues=at == before))
            before = at
        pair = window.pair(self._format)
        return BertSample(np.array(pair.ids, "<i4"), pair.boundary, tags=np.array([*tags, NO_TAG], "<i4"))

    def _index(self, token: Token, span: Span | None, continues: bool) -> int:
        """A held-out tag that training never saw adds no loss, and counts as missed."""
        if span is None:
            return self._indices[OUTSIDE] if self._prefixed else NO_TAG
        place = "I-" if continues or token.start > span[0] else "B-"  # A window may begin inside an entity.
        return self._indices.get(place * self._prefixed + span[2], NO_TAG)


def _holders(spans: list[Span], parts: list[tuple[int, int]]) -> Iterator[int | None]:
    """For each part of the text, the index of the first span that overlaps it. A lone space is an empty part."""
    for start, end in parts:
        at = bisect_right(spans, start, key=lambda span: span[1])
        yield at if at < len(spans) and spans[at][0] < max(end, start + 1) else None
