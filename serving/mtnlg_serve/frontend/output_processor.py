"""Follows the choices of one call, turning the engine's updates into pieces of text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mtnlg_serve.engine.messages import EngineOutput, FinishReason, Logprob, Request
from mtnlg_serve.errors import BadRequest, NumericalFault
from mtnlg_serve.frontend.detokenizer import IncrementalDetokenizer, TokenBytes


@dataclass(slots=True)
class OutputChunk:
    """A stretch of one choice. A whole reply is its pieces joined, so streaming cannot change it."""

    index: int  # Of the choice in the call: prompt by prompt, then choice by choice.
    request: Request
    text: str
    tokens: list[int]
    offsets: list[int]  # The character of the reply at which each token starts.
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    finish_reason: FinishReason | None
    values: str = ""  # From an encoder, as in `EngineOutput`.


class OutputProcessor:
    def __init__(self, requests: Sequence[Request], spellings: TokenBytes) -> None:
        self._spellings = spellings
        choices = [(request, choice) for request in requests for choice in range(request.choices)]
        self.open = {
            (request.id, choice): (index, request, IncrementalDetokenizer(request.sampling.stop))
            for index, (request, choice) in enumerate(choices)
        }

    def read(self, update: EngineOutput) -> OutputChunk | None:
        """None for a choice that is over. A piece that finishes when its update does not has met a stop string."""
        if (entry := self.open.get((update.request, update.choice))) is None:
            return None
        index, request, stream = entry
        reason, parts, offsets = update.finish_reason, [], []
        for token in update.tokens:
            data = b"" if token in request.stop_ids else self._spellings[token]
            offsets.append(stream.offset(data))
            parts.append(stream.add(data))
            if stream.stopped:
                break
        if reason and not stream.stopped:
            parts.append(stream.add(b"", last=True))
        reason = "stop" if stream.stopped else reason
        if reason == "error" or any(math.isnan(logprob) for logprob, _ in update.prompt_logprobs):
            raise NumericalFault("The model's logits are not finite. Its weights may be damaged, or overflow --dtype.")
        if reason == "grammar":
            raise BadRequest("The schema proved too costly to enforce part-way through the reply. Simplify it.")
        if reason:
            del self.open[update.request, update.choice]
        tokens, logprobs = update.tokens[: len(offsets)], update.logprobs[: len(offsets)]
        text = "".join(parts)
        return OutputChunk(
            index, request, text, tokens, offsets, logprobs, update.prompt_logprobs, reason, update.values
        )


def join_pieces(pieces: Iterable[OutputChunk]) -> list[OutputChunk]:
    """One piece for each choice among `pieces`, in order. The first piece of each grows in place."""
    whole: dict[int, OutputChunk] = {}
    for piece in pieces:
        if (first := whole.setdefault(piece.index, piece)) is not piece:
            first.text += piece.text
            first.tokens += piece.tokens
            first.offsets += piece.offsets
            first.logprobs += piece.logprobs
            first.finish_reason = piece.finish_reason
    return [whole[index] for index in sorted(whole)]
