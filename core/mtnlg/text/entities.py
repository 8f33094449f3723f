"""Token classification around the model: a long text's windows, and entities from each token's probabilities.

Training's validation and serving both use it. Entities are grouped as by transformers' pipeline.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from mtnlg.text.bert_inputs import Pair, PairFormat
from mtnlg.text.pieces import with_offsets
from mtnlg.text.tokenizer import Tokenizer

Aggregation = Literal["none", "simple", "first", "average", "max"]
OUTSIDE = "O"  # The label of a token that is in no entity.
# For a text that the context cannot hold. Taggers are tuned on sentences, and label late positions poorly.
_WINDOW_TOKENS, _MARGIN = 254, 32


class Token(NamedTuple):
    id: int
    start: int  # In characters of the text.
    end: int
    continues: bool  # Whether it is part of the same word as the token before.


class TagWindow(NamedTuple):
    """A part of a text. Windows overlap, and each token is labelled by the one that gives it most context."""

    tokens: list[Token]
    own: slice  # Those that this one labels.

    def pair(self, pair_format: PairFormat) -> Pair:
        return pair_format.join([token.id for token in self.tokens])


@dataclass(slots=True)
class Entity:
    kind: str
    start: int
    end: int
    total: float  # The sum of its parts' probabilities.
    parts: int = 1
    closed: bool = False  # Its last tag says that it ends there.


def usual_aggregation(tokenizer: Tokenizer) -> Aggregation:
    """Without word pieces only spaces tell words apart, and a word would take in the punctuation after it."""
    return "first" if tokenizer.word_piece_prefix else "simple"


def tag_windows(pair_format: PairFormat, text: str, longest_piece: int | None = None) -> Iterator[TagWindow]:
    """None if the text has no tokens. It is tokenized only as far as the windows that are asked for."""
    room, first = pair_format.limit - 2, 0
    margin = min(_MARGIN, room // 4)
    tokens: list[Token] = []
    for ids, offsets in with_offsets(pair_format.tokenizer, text, longest_piece):
        tokens += (_token(pair_format.tokenizer, text, *token) for token in zip(ids, offsets, strict=True))
        while len(tokens) > room:
            room = min(room, _WINDOW_TOKENS)
            ends = range(room - margin, max(first, room - 2 * margin), -1)
            end = next((at for at in ends if not tokens[at].continues), room - margin)  # Between words.
            yield TagWindow(tokens[:room], slice(first, end))
            start = next((at for at in range(end - margin, end) if not tokens[at].continues), end - margin)
            del tokens[:start]
            first = end - start
    if tokens:
        yield TagWindow(tokens, slice(first, len(tokens)))


def _token(tokenizer: Tokenizer, text: str, token: int, span: tuple[int, int]) -> Token:
    start, end = span
    if token == tokenizer.unk_id:
        continues = False
    elif prefix := tokenizer.word_piece_prefix:
        continues = tokenizer.token(token).startswith(prefix)
    else:
        continues = start > 0 and not any(map(str.isspace, text[start - 1 : start + 1]))
    return Token(token, end - len(text[start:end].lstrip()), end, continues)  # Some offsets take in the space before.


def split_tag(label: str) -> tuple[str, str]:
    """Its place in an entity, as B, I, E (the end) or S (all of it), and the entity's kind. With no prefix, I."""
    if label[1:2] == "-" and label[0] in "BIMESLU" and label[2:]:
        return {"M": "I", "L": "E", "U": "S"}.get(label[0], label[0]), label[2:]
    return "I", label


def add_tag(entities: list[Entity], label: str, start: int, end: int, probability: float = 1.0) -> None:
    """Continues the last entity, or begins another. A run of `OUTSIDE` is one too."""
    place, kind = split_tag(label)
    if entities and (last := entities[-1]).kind == kind and place in "IE" and not last.closed:
        last.end, last.total, last.parts, last.closed = end, last.total + probability, last.parts + 1, place == "E"
    else:
        entities.append(Entity(kind, start, end, probability, closed=place in "ES"))


def word_tags(
    tokens: Sequence[Token], logits: np.ndarray, aggregation: Aggregation
) -> Iterator[tuple[int, int, int, float]]:
    """For each word, or with `none` and `simple` each token: its label's index, its span, and its probability."""
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    by_token = aggregation in ("none", "simple")
    starts = [at for at, token in enumerate(tokens) if by_token or not (at and token.continues)]
    words = list(pairwise([*starts, len(tokens)]))
    if aggregation == "average":
        chosen = np.add.reduceat(probabilities, starts) / np.diff([*starts, len(tokens)])[:, None]
    elif aggregation == "max":
        tops = probabilities.max(1)
        chosen = probabilities[[first + tops[first:stop].argmax() for first, stop in words]]
    else:
        chosen = probabilities[starts]
    for (first, stop), label, probability in zip(words, chosen.argmax(1).tolist(), chosen.max(1).tolist(), strict=True):
        yield label, tokens[first].start, tokens[stop - 1].end, probability
