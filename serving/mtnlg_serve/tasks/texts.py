"""What the encoder tasks share: tokenizing texts, checking their lengths, and running the encoder on them."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Sequence

import numpy as np

from mtnlg.config import TextSettings
from mtnlg.errors import suggestion
from mtnlg.text.bert_inputs import Pair, PairFormat
from mtnlg.text.tokenizer import Tokenizer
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
    settings: TextSettings | None = None,
    prompt_name: str | None = None,
) -> list[Pair]:
    """Truncates each pair to `limit` tokens, or to those of `settings`; the caller checks `dropped`."""
    settings = settings or TextSettings()
    formatter = pair_format(input_processor, min(settings.max_tokens or limit, limit), field)
    if input_processor.is_server:
        _refuse_long(texts, field)
        _refuse_long(second_texts or (), "second_texts")
    if prompt := find_prompt(settings, prompt_name):
        texts = [prompt + text for text in texts]

    def ids(batch: Sequence[str]) -> list[list[int]]:
        tokenizer = formatter.tokenizer
        return tokenizer.encode_batch(_lowercase(tokenizer, batch) if settings.lowercase else batch)

    with as_bad_request(field):
        rows = list(zip(*map(ids, [texts] if second_texts is None else [texts, second_texts]), strict=True))
    pairs = [formatter.join(*row) for row in rows]
    if settings.truncate_left:
        for index, (row, pair) in enumerate(zip(rows, pairs, strict=True)):
            ends = (text[len(text) - count :] for text, count in zip(row, pair.kept, strict=True))
            pairs[index] = formatter.join(*ends)._replace(dropped=pair.dropped)
    return pairs


def find_prompt(settings: TextSettings, name: str | None) -> str:
    prompts = dict(settings.prompts)
    if name is not None and name not in prompts:
        fix = suggestion(name[:100], prompts) if prompts else "Leave it out."
        raise bad_field("prompt_name", f"this model has no prompt named {name[:100]!r}. {fix}")
    return prompts.get(name or settings.default_prompt or "", "")


def _lowercase(tokenizer: Tokenizer, texts: Sequence[str]) -> list[str]:
    """As a tokenizer's own normalizer would: special tokens stay, and a final sigma is like any other."""
    special = [tokenizer.token(x) for x in range(tokenizer.vocab_size) if tokenizer.is_special(x)]
    pattern = re.compile(f"({'|'.join(map(re.escape, special))})")
    return ["".join(x if x in special else "".join(map(str.lower, x)) for x in pattern.split(text)) for text in texts]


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
    input_processor: InputProcessor, head: Head, pairs: Sequence[Pair], field: str, **options: int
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
    for request in [input_processor.encoder_request(head, each, field, **options) for each in rounds]:
        (chunk,) = yield [request]
        data += b64decode(chunk.values)
    values = np.frombuffer(data, np.float32)
    if not np.isfinite(values).all():
        raise NumericalError("The model's outputs are not finite. Its weights may be damaged, or overflow --dtype.")
    return values
