"""The shapes of OpenAI's completions API."""

from __future__ import annotations

import secrets
import time
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mtnlg.errors import suggestion
from mtnlg_serve.api.intake import Prompt, read_sampling
from mtnlg_serve.api.text import Spellings
from mtnlg_serve.api.transcript import Piece
from mtnlg_serve.engine.messages import MAX_TOP_LOGPROBS, Logprob, Sampling
from mtnlg_serve.errors import BadRequest

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class _StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    include_usage: bool | None = False


class _Envelope(BaseModel):
    """The fields that are not sampling options."""

    model_config = ConfigDict(strict=True)

    model: str | None = None
    prompt: Any
    stream: bool = False
    stream_options: _StreamOptions | None = None
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = None
    suffix: str = ""
    user: str = ""  # A label for the client's own records.


_SAMPLING_FIELDS = set(Sampling.model_fields) - {"logprobs", "prompt_logprobs", "top_logprobs"}
_FIELDS = _SAMPLING_FIELDS | set(_Envelope.model_fields)


class Completion:
    """Reads one request's body, and words its replies."""

    def __init__(self, body: Json, model: str, spellings: Spellings) -> None:
        given = {field: value for field, value in body.items() if value is not None}
        if (unknown := next((field[:100] for field in given if field not in _FIELDS), None)) is not None:
            raise BadRequest(f"{unknown!r} is not a field of this API. {suggestion(unknown, _FIELDS)}", unknown)
        options = {field: given.pop(field) for field in _SAMPLING_FIELDS if field in given}
        try:
            envelope = _Envelope.model_validate(given)
        except ValidationError as error:
            raise BadRequest.from_validation(error) from None
        if envelope.logprobs is not None:
            options |= {"logprobs": True, "prompt_logprobs": envelope.echo, "top_logprobs": envelope.logprobs}
        self.prompts, self.sampling = _prompts(envelope.prompt), read_sampling(options)
        if envelope.suffix:
            raise BadRequest("suffix: filling in the middle is not supported. Leave it out.", "suffix")
        if envelope.best_of not in (None, self.sampling.n):
            raise BadRequest("best_of: it must equal n. Ask for n choices with logprobs, and pick one.", "best_of")
        if envelope.stream_options and not envelope.stream:
            raise BadRequest("stream_options: it needs stream to be true.", "stream_options")
        self.model, self.stream, self._echo = envelope.model, envelope.stream, envelope.echo
        self.streams_usage = bool(envelope.stream_options and envelope.stream_options.include_usage)
        self._spellings = spellings
        self._echoed: dict[int, int] = {}  # The length of the prompt's text, for each choice that has begun.
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def reply(self, pieces: list[Piece], usage: tuple[int, int] | None = None) -> Json:
        """A whole reply or a chunk of a stream. `usage` is the prompt and completion tokens."""
        reply = {**self._head, "choices": [self._choice(piece) for piece in pieces]}
        if usage:
            reply["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
        elif self.streams_usage:
            reply["usage"] = None
        return reply

    def _choice(self, piece: Piece) -> Json:
        echo = ""
        if echoes := self._echo and piece.index not in self._echoed:
            prompt = self.prompts[piece.index // self.sampling.n]
            echo = prompt if isinstance(prompt, str) else self._spellings.prompt_text(piece.request.prompt)
            self._echoed[piece.index] = len(echo)
        logprobs = None
        if self.sampling.logprobs:
            offsets = [self._echoed.get(piece.index, 0) + offset for offset in piece.offsets]
            tokens, scores = piece.tokens, list[Logprob | None](piece.logprobs)
            if echoes:
                offsets = self._spellings.offsets(piece.request.prompt, echo) + offsets
                tokens, scores = piece.request.prompt + tokens, [None, *piece.prompt_logprobs, *scores]
            logprobs = {
                "tokens": [self._name(token) for token in tokens],
                "token_logprobs": [score and max(score[0], _LOWEST_LOGPROB) for score in scores],
                "top_logprobs": [
                    score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets,
            }
        text = echo + piece.text
        return {"index": piece.index, "text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _top(self, token: int, score: Logprob) -> dict[str, float]:
        """The likeliest tokens, and the chosen one."""
        top: dict[str, float] = {}
        for other, logprob in (*score[1], (token, score[0])):
            top.setdefault(self._name(other), max(logprob, _LOWEST_LOGPROB))
        return top

    def _name(self, token: int) -> str:
        data = self._spellings.true_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _prompts(given: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(token) is int for token in item))

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise BadRequest("prompt: expected a text, a list of token ids, or a list of either.", "prompt")
