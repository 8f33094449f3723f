"""What the encoder tasks share: tokenizing texts, checking their lengths, and running the encoder on them."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mtnlg.config import TextSettings
from mtnlg.errors import suggestion
from mtnlg.text.bert_inputs import Pair, PairFormat
from mtnlg.text.pieces import special_ids
from mtnlg_serve.engine.messages import Head
from mtnlg_serve.errors import ContextLengthExceeded, NumericalError, as_bad_request, bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import MAX_TEXT_CHARACTERS, MAX_TEXTS
from mtnlg_serve.tasks.tokenize import check_size, encode_in_pieces

ROUND_TOKENS = 1 << 15  # Enough for many steps, and few enough that no message stalls the workers.
_MAX_TOKENS = _MAX_REPLY_NUMBERS = 1024 * MAX_TEXTS  # Of one call to a server.
_NUMBERS_IN_A_PIECE = 1 << 16
# So many characters count as one more token of a round: a long text may have few tokens, and take long to tokenize.
CHARACTERS_PER_TOKEN = 16
_Window = TypeVar("_Window")


class Tokens(NamedTuple):
    """Of one text: as many as a model might read."""

    ids: list[int]
    length: int  # Before it was cut to the model's limit.
    unread: int = 0  # How many more the request itself has cut.


class _DecoderFormat:
    """Like `PairFormat`, for one text, with whatever the tokenizer puts around it, such as a last EOS to pool."""

    def __init__(self, input_processor: InputProcessor, limit: int, field: str) -> None:
        self.tokenizer, self.limit = input_processor.tokenizer(field), limit
        self._before, self._after = special_ids(self.tokenizer.encode)

    def kept(self, length: int) -> tuple[int, ...]:
        return (max(0, min(length, self.limit - len(self._before) - len(self._after))),)

    def join(self, text: Sequence[int]) -> Pair:
        ids = [*self._before, *text, *self._after]
        return Pair(ids, len(ids), kept=(len(text),))


class Reader:
    """Tokenizes texts as `settings` say, and cuts them to `limit` tokens. The caller checks a pair's `dropped`."""

    def __init__(
        self, input_processor: InputProcessor, settings: TextSettings, field: str, limit: int | None = None
    ) -> None:
        limit = limit or input_processor.context
        self._input_processor, self._settings, self._field = input_processor, settings, field
        make_format = pair_format if input_processor.config.is_encoder else _DecoderFormat
        self._format = make_format(input_processor, min(settings.max_tokens or limit, limit), field)
        self._tokenizer = tokenizer = self._format.tokenizer
        if settings.lowercase:
            self._special = {tokenizer.token(x) for x in range(tokenizer.vocab_size) if tokenizer.is_special(x)}
            self._special_pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._special)))})")

    def read(self, texts: Sequence[str], field: str, prompt: str = "", most: int | None = None) -> Steps[list[Tokens]]:
        refuse_long(self._input_processor, texts, field)
        found: list[Tokens] = []
        prompted, total = [prompt + text for text in texts], 0
        for finished in encode_in_pieces(self._input_processor, self._encode, prompted, field):
            for ids in finished:
                length = min(len(ids), most or len(ids))
                found.append(Tokens(self._cut(ids, min(length, self._format.limit)), length, len(ids) - length))
                total += len(found[-1].ids)
            check_tokens(self._input_processor, total, field)
            if len(found) < len(texts):
                yield []
        return found

    def join(self, *columns: Sequence[Tokens]) -> list[Pair]:
        """Each text alone, or with the text at its place in a second column."""
        rows = list(zip(*columns, strict=True))
        total = sum(min(sum(text.length for text in row), self._format.limit) for row in rows)
        check_tokens(self._input_processor, total, self._field)
        return list(map(self._pair, rows))

    def _pair(self, row: Sequence[Tokens]) -> Pair:
        kept = self._format.kept(*(text.length for text in row))
        pair = self._format.join(*(self._cut(text.ids, count) for text, count in zip(row, kept, strict=True)))
        return pair._replace(dropped=sum(text.length + text.unread for text in row) - sum(kept))

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[len(ids) - count :] if self._settings.truncate_left else ids[:count]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer.encode_batch(list(map(self._lowercase, texts)) if self._settings.lowercase else texts)

    def _lowercase(self, text: str) -> str:
        """As a tokenizer's own normalizer would: special tokens stay, and a final sigma is like any other."""
        parts = self._special_pattern.split(text)
        return "".join(part if part in self._special else "".join(map(str.lower, part)) for part in parts)


def check_count(input_processor: InputProcessor, count: int, field: str) -> None:
    check_size(input_processor, field, count, MAX_TEXTS, "texts")


def check_tokens(input_processor: InputProcessor, count: int, field: str) -> None:
    check_size(input_processor, field, count, _MAX_TOKENS, "tokens or more")


def check_reply(input_processor: InputProcessor, numbers: int, field: str) -> None:
    check_size(input_processor, field, numbers, _MAX_REPLY_NUMBERS, "numbers in the reply")


def reply_pieces(rows: int, width: int) -> Iterator[range]:
    """Runs of a reply's rows of `width` numbers, each quick to build."""
    step = max(_NUMBERS_IN_A_PIECE // width, 1)
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


def pair_format(input_processor: InputProcessor, limit: int, field: str) -> PairFormat:
    tokenizer = input_processor.tokenizer(field)
    with as_bad_request(field):
        return PairFormat(tokenizer, limit)


def find_prompt(settings: TextSettings, name: str | None = None) -> str:
    prompts = dict(settings.prompts)
    if name is not None and name not in prompts:
        fix = suggestion(name[:100], prompts) if prompts else "Leave it out."
        raise bad_field("prompt_name", f"this model has no prompt named {name[:100]!r}. {fix}")
    return prompts.get(name or settings.default_prompt or "", "")


def too_long(field: str, reason: str) -> ContextLengthExceeded:
    return ContextLengthExceeded(f"{field}: {reason}", field)


def refuse_long(input_processor: InputProcessor, texts: Sequence[str], field: str) -> None:
    for index, text in enumerate(texts if input_processor.is_server else ()):
        if len(text) > MAX_TEXT_CHARACTERS:
            detail = f"number {index} has {len(text):,} characters, and a server takes {MAX_TEXT_CHARACTERS:,}"
            raise too_long(field, f"{detail}. Shorten it.")


def refuse_truncated(pairs: Sequence[Pair], field: str, advice: str = "Shorten it, or set truncate.") -> None:
    for index, pair in enumerate(pairs):
        if pair.dropped:
            fitting = len(pair.ids)
            detail = f"number {index} has {fitting + pair.dropped} tokens"
            # Clients know this error by OpenAI's phrase.
            raise too_long(field, f"{detail}. This model's maximum context length is {fitting} tokens. {advice}")


def window_rounds(windows: Iterable[tuple[_Window | None, int]]) -> Iterator[list[_Window]]:
    """From each window and its tokens, a round's at a time: their offsets take much memory. None is only a cost."""
    pending: list[_Window] = []
    room = ROUND_TOKENS
    for window, tokens in windows:
        room -= tokens
        if window is not None:
            pending.append(window)
        if room <= 0:
            yield pending
            pending, room = [], ROUND_TOKENS
    if pending:
        yield pending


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
    if not rounds:
        yield []  # Finding that texts have no tokens takes time too.
    data = bytearray()
    for each in rounds:
        (chunk,) = yield [input_processor.encoder_request(head, each, field, **options)]
        data += b64decode(chunk.values)
    values = np.frombuffer(data, np.float32)
    if not np.isfinite(values).all():
        raise NumericalError("The model's outputs are not finite. Its weights may be damaged, or overflow --dtype.")
    return values
