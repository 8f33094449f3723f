"""Turns the engine's outputs for one API call into chunks of text, and applies stop strings."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtnlg_serve.engine.messages import EngineOutput, FinishReason, Logprob, Request
from mtnlg_serve.errors import BadRequest, NumericalError
from mtnlg_serve.frontend.detokenizer import IncrementalDetokenizer, TokenBytes

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_NOT_FINITE = "The model's logits are not finite. Its weights may be damaged, or overflow --dtype."


@dataclass(slots=True)
class OutputChunk:
    """New output of one choice. An unstreamed reply is the same chunks joined, so streaming cannot change it."""

    index: int  # Of the choice in the call: prompt by prompt, then choice by choice.
    request: Request
    text: str
    tokens: list[int]
    offsets: list[int]  # The character of the reply at which each token starts.
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    finish_reason: FinishReason | None
    values: str = ""  # From an encoder, as in `EngineOutput`.
    cached_tokens: int = 0  # How much of the prompt came from the prefix cache.
    stop_string: str | None = None  # The one that ended the reply.


class TokenUsage(NamedTuple):
    prompt: int
    completion: int
    cached: int = 0


class OutputProcessor:
    def __init__(self, requests: Sequence[Request], token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._prompt_logprobs: dict[int, list[Logprob]] = {}  # By request id. Its choices share the list.
        self._started: set[int] = set()
        choices = [(request, choice) for request in requests for choice in range(request.choices)]
        self.open = {
            (request.id, choice): (
                index,
                request,
                IncrementalDetokenizer(request.sampling.stop, request.sampling.min_tokens),
            )
            for index, (request, choice) in enumerate(choices)
        }

    def process(self, output: EngineOutput) -> OutputChunk | None:
        """None for a finished choice. If the chunk has a finish reason and `output` has none, a stop string matched."""
        if output.prompt_logprobs and any(math.isnan(logprob) for logprob, _ in output.prompt_logprobs):
            raise NumericalError(_NOT_FINITE)
        if output.choice < 0:
            self._prompt_logprobs.setdefault(output.request, []).extend(output.prompt_logprobs)
            return None
        if (entry := self.open.get((output.request, output.choice))) is None:
            return None
        index, request, detokenizer = entry
        reason, parts, offsets = output.finish_reason, [], []
        for token in output.tokens:
            data = self._token_bytes.raw(token) if token in request.spelled_ids else self._token_bytes[token]
            data = b"" if token in request.stop_ids else data
            offsets.append(detokenizer.offset(data))
            parts.append(detokenizer.add(data))
            if detokenizer.stopped:
                break
        if reason and not detokenizer.stopped:
            parts.append(detokenizer.add(b"", last=True))
        reason = "stop" if detokenizer.stopped else reason
        if reason == "error":
            raise NumericalError(_NOT_FINITE)
        if reason == "grammar":
            raise BadRequest("The schema proved too costly to enforce part-way through the reply. Simplify it.")
        if reason:
            del self.open[output.request, output.choice]
        tokens, logprobs = output.tokens[: len(offsets)], output.logprobs[: len(offsets)]
        text = "".join(parts)
        chunk = OutputChunk(index, request, text, tokens, offsets, logprobs, output.prompt_logprobs, reason)
        if index not in self._started:
            self._started.add(index)
            chunk.prompt_logprobs = output.prompt_logprobs or self._prompt_logprobs.get(request.id, [])
        chunk.values, chunk.cached_tokens, chunk.stop_string = output.values, output.cached_tokens, detokenizer.stopped
        return chunk


def extend(first: OutputChunk, following: OutputChunk) -> None:
    first.text += following.text
    first.tokens += following.tokens
    first.offsets += following.offsets
    first.logprobs += following.logprobs
    first.finish_reason, first.stop_string = following.finish_reason, following.stop_string


def join_chunks(chunks: Iterable[OutputChunk]) -> list[OutputChunk]:
    """Merges the chunks of each choice, in order of choice. Each choice's first chunk is modified in place."""
    joined: dict[int, OutputChunk] = {}
    for chunk in chunks:
        if (first := joined.setdefault(chunk.index, chunk)) is not chunk:
            extend(first, chunk)
    return [joined[index] for index in sorted(joined)]
