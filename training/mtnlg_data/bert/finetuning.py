"""An encoder's fine-tuning samples: labelled texts, or windows of a context with the span of an answer."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

import numpy as np
import xxhash

from mtnlg.errors import MtnlgError
from mtnlg.text.bert_inputs import AnswerSpan, PairFormat, Window, best_span
from mtnlg_data.bert.labelled import Example
from mtnlg_data.bert.metrics import label_metrics, squad_metrics
from mtnlg_data.bert.questions import Question
from mtnlg_data.bert.sample import BertSample, BertSource, unknown_tokens
from mtnlg_data.gpt_dataset import held_out
from mtnlg_data.permutation import permuted

_Item = TypeVar("_Item")
Target = tuple[Example, float]  # An example, with its label's index or its score.


def divide(
    items: list[_Item], given: list[_Item] | None, fraction: float, limit: int | None
) -> tuple[list[_Item], list[_Item]]:
    """The training and validation split. Validation is up to `limit` of `given`, or else of a fraction of `items`.

    Both selections are spread over the file, which may be sorted, and are the same in every run.
    """
    if given is None:
        chosen = _spread(len(items), held_out(len(items), fraction))
        given, taken = [items[index] for index in chosen], set(chosen)
        items = [item for index, item in enumerate(items) if index not in taken]
    if not items:
        raise MtnlgError("no example is left to train on. Add more, or set validation_fraction: 0.")
    return items, [given[index] for index in _spread(len(given), min(len(given), limit or len(given)))]


def _spread(size: int, count: int) -> list[int]:
    return list(range(size)) if count == size else [permuted(index, size, "validation") for index in range(count)]


class SupervisedSource(BertSource):
    summary: str
    validation_examples: int

    def __init__(self, pair_format: PairFormat, training: list[BertSample], validation: list[BertSample]) -> None:
        self._samples = training + validation
        self.training_windows, self.validation_windows = len(training), len(validation)
        digest = xxhash.xxh3_128()
        for sample in training:
            digest.update(sample.ids.tobytes() + repr(sample.target).encode() + sample.tags.tobytes())
        self.identity = digest.hexdigest()
        self._unknown = unknown_tokens(np.concatenate([sample.ids for sample in training]), pair_format.tokenizer)

    def sample(self, window: int, key: int) -> BertSample:
        return self._samples[window]


class LabelSource(SupervisedSource):
    def __init__(self, pair_format: PairFormat, training: list[Target], validation: list[Target], labels: int) -> None:
        examples, targets = zip(*training, *validation, strict=True)
        seconds = [example.pair for example in examples if example.pair is not None]
        if 0 < len(seconds) < len(examples):
            raise MtnlgError("some files have one text in each example, and some have two. Give all the same columns.")
        pairs = pair_format.encode([example.text for example in examples], seconds or None)
        samples = [
            BertSample(np.array(pair.ids, "<i4"), pair.boundary, (target,))
            for pair, target in zip(pairs, targets, strict=True)
        ]
        super().__init__(pair_format, samples[: len(training)], samples[len(training) :])
        self._labels, self.validation_examples = labels, len(validation)
        self.summary = (
            f"{len(training):,} {'pairs of texts' if seconds else 'texts'} to train on and {len(validation):,} to "
            f"validate on, of {fmean(len(pair.ids) for pair in pairs):.0f} tokens on average; "
            f"{sum(pair.dropped > 0 for pair in pairs):,} cut to {pair_format.limit}; {self._unknown}"
        )

    def predict(self, window: int, logits: np.ndarray) -> tuple[float, float]:
        return float(logits[0] if self._labels == 1 else logits.argmax()), self._samples[window].target[0]

    def metrics(self, predictions: Sequence[tuple[float, float]]) -> dict[str, float]:
        predicted, expected = zip(*predictions, strict=True)
        return label_metrics(predicted, expected, self._labels)


class SpanSource(SupervisedSource):
    """As in BERT, a window that does not hold the whole answer points at [CLS]."""

    def __init__(self, pair_format: PairFormat, training: list[Question], validation: list[Question]) -> None:
        usable = [question for question in training if _answer_span(question)]
        samples = [_span_sample(q, window) for q in usable for window in pair_format.windows(q.question, q.context)]
        if not samples:
            raise MtnlgError("no answer is a part of its context. Give answers that quote the context exactly.")
        self._questions, self.validation_examples = validation, len(validation)
        self._windows = [
            (n, window) for n, q in enumerate(validation) for window in pair_format.windows(q.question, q.context)
        ]
        held = [_span_sample(validation[number], window) for number, window in self._windows]
        super().__init__(pair_format, samples, held)
        lost = len(training) - len(usable)
        self.summary = (
            f"{len(usable):,} questions in {len(samples):,} windows to train on, "
            f"and {len(validation):,} in {len(self._windows):,} to validate on; {self._unknown}"
        ) + (f"; {lost:,} left out, as their answers are not in their contexts" if lost else "")

    def predict(self, window: int, logits: np.ndarray) -> tuple[int, AnswerSpan]:
        number, read = self._windows[window - self.training_windows]
        return number, best_span(read, logits)

    def metrics(self, predictions: Sequence[tuple[int, AnswerSpan]]) -> dict[str, float]:
        answers = [""] * len(self._questions)
        for number, (_, start, end) in sorted(predictions):  # Each question's likeliest span comes last.
            answers[number] = self._questions[number].context[start:end]
        scores = [squad_metrics(answer, q.answers) for answer, q in zip(answers, self._questions, strict=True)]
        return {name: fmean(score[name] for score in scores) for name in scores[0]}


def _answer_span(question: Question) -> tuple[int, int] | None:
    """The answer's character range in the context: at the stated start, or else at its first occurrence."""
    answer = question.answers[0].strip()
    start = question.context.find(answer, max(question.start, 0))
    if start < 0 or not 0 <= start - question.start <= len(question.answers[0]) - len(answer):
        start = question.context.find(answer)
    return (start, start + len(answer)) if answer and start >= 0 else None


def _span_sample(question: Question, window: Window) -> BertSample:
    span = _answer_span(question)
    tokens = window.tokens_of(*span) if span else None
    return BertSample(np.array(window.pair.ids, "<i4"), window.pair.boundary, tokens or (0, 0))
