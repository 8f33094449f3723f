"""An encoder's labels for texts, or for pairs of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from pydantic import Field

from mtnlg.config import CrossEncoder
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import ManyTexts, TaskReply, TaskRequest, Truncate

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": np.asarray,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "tanh": np.tanh,
}


class ClassifyRequest(TaskRequest):
    """Labels texts, or pairs of texts."""

    texts: ManyTexts
    second_texts: ManyTexts | None = Field(None, description="One for each of `texts`, with which it makes a pair.")
    truncate: Truncate = None


class Classification(TaskReply):
    """The likeliest label, with its probability as `score`. A regression's is its value, after any activation."""

    index: int
    label: str
    score: float
    probabilities: list[float] = Field(description="One for each label; none for a regression.")
    logits: list[float]
    dropped_tokens: int


class ClassifyReply(TaskReply):
    """The model's labels, and a result for each text."""

    labels: list[str]
    results: list[Classification]


def classify(input_processor: InputProcessor, params: ClassifyRequest) -> Steps[ClassifyReply]:
    texts.check_count(input_processor, len(params.texts), "texts")
    if params.second_texts and len(params.second_texts) != len(params.texts):
        detail = f"there are {len(params.second_texts)}, for {len(params.texts)} texts. Give one for each."
        raise bad_field("second_texts", detail)
    config = input_processor.config
    settings, labels = config.cross_encoder or CrossEncoder(), config.labels
    texts.check_reply(input_processor, len(params.texts) * 2 * len(labels), "texts")
    reader = texts.Reader(input_processor, settings, "texts")
    columns = [(yield from reader.read(params.texts, "texts", texts.find_prompt(settings)))]
    if params.second_texts:
        columns.append((yield from reader.read(params.second_texts, "second_texts")))
    pairs = reader.join(*columns)
    if not (config.cross_encoder if params.truncate is None else params.truncate):
        texts.refuse_truncated(pairs, "texts")
    values = yield from texts.run_encoder(input_processor, "classify", pairs, "texts")
    logits = values.reshape(len(pairs), -1).astype(np.float64)
    probabilities = _probabilities(logits, config.multi_label)
    is_probability = probabilities.size and settings.activation == "identity"
    scores = probabilities if is_probability else ACTIVATIONS[settings.activation](logits)

    def result(row: int, index: int) -> Classification:
        return Classification(
            index=index,
            label=labels[index],
            score=float(scores[row, index]),
            probabilities=probabilities[row].tolist(),
            logits=logits[row].tolist(),
            dropped_tokens=pairs[row].dropped,
        )

    results: list[Classification] = []
    likeliest = logits.argmax(1).tolist()
    for rows in texts.reply_pieces(len(pairs), 2 * len(labels)):
        if results:
            yield []
        results += (result(row, likeliest[row]) for row in rows)
    return ClassifyReply(labels=list(labels), results=results)


def _probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    if logits.shape[1] == 1 and not multi_label:
        return logits[:, :0]
    log_normalizer = np.logaddexp(logits, 0) if multi_label else np.logaddexp.reduce(logits, axis=1, keepdims=True)
    probabilities: np.ndarray = np.exp(logits - log_normalizer)
    return probabilities
