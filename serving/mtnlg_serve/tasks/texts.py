"""What an encoder's tasks share: laying texts out, refusing those that do not fit, and having them read."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Sequence

import numpy as np

from mtnlg.text.bert_inputs import Pair, PairFormat
from mtnlg_serve.engine.messages import Head
from mtnlg_serve.errors import BadRequest, NumericalFault
from mtnlg_serve.frontend.chat_template import blaming
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import LONGEST_TEXT, MOST_TEXTS

ROUND_TOKENS = 1 << 15  # Enough for many steps, and few enough that no message holds up the workers.


def check_count(input_processor: InputProcessor, count: int, field: str) -> None:
    if input_processor.is_shared and count > MOST_TEXTS:
        raise BadRequest(f"{field}: there are {count:,}, and a call takes {MOST_TEXTS:,}. Split it.", field)


def pair_format(input_processor: InputProcessor, limit: int, field: str) -> PairFormat:
    tokenizer = input_processor.tokenizer(field)
    with blaming(field):
        return PairFormat(tokenizer, limit)


def lay_out(
    input_processor: InputProcessor,
    limit: int,
    field: str,
    texts: Sequence[str],
    second_texts: Sequence[str] | None = None,
) -> list[Pair]:
    """Each is cut to `limit`, so the caller looks at what was dropped."""
    layout = pair_format(input_processor, limit, field)
    if input_processor.is_shared:
        _refuse_long(texts, field)
        _refuse_long(second_texts or (), "second_texts")
    with blaming(field):
        return layout.encode(texts, second_texts)


def _refuse_long(texts: Sequence[str], field: str) -> None:
    for place, text in enumerate(texts):
        if len(text) > LONGEST_TEXT:
            cause = f"number {place} has {len(text):,} characters, and a server takes {LONGEST_TEXT:,}"
            raise BadRequest(f"{field}: {cause}. Shorten it.", field)


def refuse_cuts(pairs: Sequence[Pair], field: str, advice: str = "Shorten it, or set truncate.") -> None:
    for place, pair in enumerate(pairs):
        if pair.dropped:
            fitting = len(pair.ids)
            cause = f"number {place} has {fitting + pair.dropped} tokens, and this model reads {fitting}"
            raise BadRequest(f"{field}: {cause}. {advice}", field)


def read(
    input_processor: InputProcessor, head: Head, pairs: Sequence[Pair], field: str, top_k: int = 0
) -> Steps[np.ndarray]:
    """The numbers that `Texts` describes, for all of `pairs`, end to end."""
    rounds: list[list[Pair]] = []
    room = 0
    for pair in pairs:
        if room <= 0:
            rounds.append([])
            room = ROUND_TOKENS
        rounds[-1].append(pair)
        room -= len(pair.ids)
    data = bytearray()
    for request in [
        input_processor.reading(head, each, field, top_k) for each in rounds
    ]:  # All are checked before any runs.
        (piece,) = yield [request]
        data += b64decode(piece.values)
    values = np.frombuffer(data, np.float32)
    if not np.isfinite(values).all():
        raise NumericalFault("The model's outputs are not finite. Its weights may be damaged, or overflow --dtype.")
    return values
