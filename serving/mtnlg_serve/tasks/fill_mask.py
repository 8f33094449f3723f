"""An encoder's likeliest tokens for each mask in a text."""

from __future__ import annotations

import math

from pydantic import Field

from mtnlg.config import TextSettings
from mtnlg.text import pieces
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import ManyTexts, TaskReply, TaskRequest

_MAX_CANDIDATES = 1 << 16  # In a server's reply.
_TEXTS_IN_A_PIECE = 64


class FillMaskRequest(TaskRequest):
    """Finds the likeliest tokens for each mask in some texts: `[MASK]`, or the model's own, such as `<mask>`."""

    texts: ManyTexts = Field(examples=[["Paris is the [MASK] of France."]])
    top_k: int = Field(5, ge=1, le=100)


class Candidate(TaskReply):
    token: str = Field(description="As the vocabulary spells it, such as `##ing`.")
    text: str = Field(description="What it adds to a text: `ing`, or ` Paris` with the space that starts a word.")
    token_id: int
    probability: float


class Mask(TaskReply):
    """`text[start:end]` is the mask, counting Unicode code points. The likeliest candidate is first."""

    start: int
    end: int
    candidates: list[Candidate]


class Filling(TaskReply):
    masks: list[Mask]


class FillMaskReply(TaskReply):
    """A result for each text."""

    results: list[Filling]


def fill_mask(input_processor: InputProcessor, params: FillMaskRequest) -> Steps[FillMaskReply]:
    texts.check_count(input_processor, len(params.texts), "texts")
    reader = texts.Reader(input_processor, TextSettings(), "texts")
    pairs = reader.join((yield from reader.read(params.texts, "texts")))
    tokenizer = input_processor.tokenizer("texts")
    texts.refuse_truncated(pairs, "texts", "Shorten it.")
    if (mask_id := tokenizer.mask_id) is None:
        raise bad_field("texts", "this model's tokenizer has no mask token. Name it in tokenizer_config.json.")
    counts, top_k = [pair.ids.count(mask_id) for pair in pairs], min(params.top_k, input_processor.config.vocab)
    if 0 in counts:
        detail = f"number {counts.index(0)} has no {tokenizer.token(mask_id)}. Put one where a word is missing."
        raise bad_field("texts", detail)
    if input_processor.is_server and sum(counts) * top_k > _MAX_CANDIDATES:
        detail = f"the reply would have {sum(counts) * top_k:,} candidates, and a call gets {_MAX_CANDIDATES:,}"
        raise bad_field("top_k", f"{detail}. Lower it, or split the call.")
    values = yield from texts.run_encoder(input_processor, "mask", pairs, "texts", top_k=top_k)
    found = iter(values.reshape(-1, top_k, 2).tolist())

    def candidate(token: int, logprob: float) -> Candidate:
        text = tokenizer.token_bytes(token).decode(errors="replace")
        return Candidate(token=tokenizer.token(token), text=text, token_id=token, probability=math.exp(logprob))

    def mask(text: str, start: int, end: int) -> Mask:
        candidates = [candidate(int(token), logprob) for token, logprob in next(found)]
        # RoBERTa's mask takes in the spaces before it.
        start, end = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
        return Mask(start=start, end=end, candidates=candidates)

    def filling(text: str) -> Filling:
        tokens = (token for piece in pieces.with_offsets(tokenizer, text) for token in zip(*piece, strict=True))
        return Filling(masks=[mask(text, *span) for token, span in tokens if token == mask_id])

    results: list[Filling] = []
    for batch in pieces.batches(params.texts, pieces.PIECE_CHARACTERS, _TEXTS_IN_A_PIECE):
        if results:
            yield []
        results += map(filling, batch)
    return FillMaskReply(results=results)
