"""What the encoder tasks share: tokenizing texts, checking their lengths, and running the encoder on them."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Sequence

import numpy as np

from mtnlg.text.bert_inputs import Pair, PairFormat
from mtnlg_serve.engine.messages import Head
from mtnlg_serve.errors import NumericalError, as_bad_request, bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import MAX_TEXT_CHARACTERS, MAX_TEXTS

ROUND_TOKENS = 1 << 15  # Enough for many steps, and few enough that no message stalls the workers.


def check_count(input_processor: InputProcessor, count: int, field: str) -> None:
    if input_processor.is_server and count > MAX_TEXTS:
        raise bad_field(field, f"there are {count:,}, and a call takes {MAX_TEXTS:,}. Split it.")


def pair_format(input_processor: InputProcessor, limit: int, field: str) -> PairFormat:
    tokenizer = input_processor.tokenizer(field)
    with as_bad_request(field):
        return PairFormat(tokenizer, limit)


def encode(
    input_processor: InputProcessor,
    limit: int,
    field: str,
    texts: Sequence[str],
    second_texts: Sequence[str] | None = None,
) -> list[Pair]:
    """Truncates each pair to `limit` tokens; the caller checks `dropped`."""
    formatter = pair_format(input_processor, limit, field)
    if input_processor.is_server:
        _refuse_long(texts, field)
        _refuse_long(second_texts or (), "second_texts")
    with as_bad_request(field):
        return formatter.encode(texts, second_texts)


def _refuse_long(texts: Sequence[str], field: str) -> None:
    for index, text in enumerate(texts):
        if len(text) > MAX_TEXT_CHARACTERS:
            detail = f"number {index} has {len(text):,} characters, and a server takes {MAX_TEXT_CHARACTERS:,}"
            raise bad_field(field, f"{detail}. Shorten it.")


def refuse_truncated(pairs: Sequence[Pair], field: str, advice: str = "Shorten it, or set truncate.") -> None:
    for index, pair in enumerate(pairs):
        if pair.dropped:
            fitting = len(pair.ids)
            detail = f"number {index} has {fitting + pair.dropped} tokens, and this model reads {fitting}"
            raise bad_field(field, f"{detail}. {advice}")


def run_encoder(
    input_processor: InputProcessor, head: Head, pairs: Sequence[Pair], field: str, top_k: int = 0
) -> Steps[np.ndarray]:
    """The head's outputs for all of `pairs`, concatenated. `engine.messages` has their layout."""
    rounds: list[list[Pair]] = []
    room = 0
    for pair in pairs:
        if room <= 0:
            rounds.append([])
            room = ROUND_TOKENS
        rounds[-1].append(pair)
        room -= len(pair.ids)
    data = bytearray()
    # A list, so that all are validated before any runs.
    for request in [input_processor.encoder_request(head, each, field, top_k) for each in rounds]:
        (chunk,) = yield [request]
        data += b64decode(chunk.values)
    values = np.frombuffer(data, np.float32)
    if not np.isfinite(values).all():
        raise NumericalError("The model's outputs are not finite. Its weights may be damaged, or overflow --dtype.")
    return values
