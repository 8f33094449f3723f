"""The shapes of OpenAI's completions API."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    WithJsonSchema,
    model_validator,
)

from mtnlg_serve.engine.messages import MAX_TOP_LOGPROBS, Logprob, Request, SamplingParams
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.input_processor import InputProcessor, Prompt, read_fields, read_sampling
from mtnlg_serve.frontend.output_processor import OutputChunk

Json = dict[str, Any]
# A switch that can only be off. The literal alone would also take 0.
Off = Annotated[Literal[False], BeforeValidator(lambda given: given is not False)]

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.

_SAMPLING_FIELDS = set(SamplingParams.model_fields) - {"logprobs", "prompt_logprobs", "top_logprobs"}
_ONE_PROMPT = [{"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}]
_PROMPT_SCHEMA = {"anyOf": [*_ONE_PROMPT, {"type": "array", "items": {"anyOf": _ONE_PROMPT}}], "minItems": 1}


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Shape):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(None, description="Every chunk has the usage so far.")
    include_obfuscation: Off | None = None


class Options(Shape):
    """What completions and chat share. `SamplingParams` checks the fields that are typed `Any` here."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="A label for the client's own records.")
    max_tokens: int | None = Field(None, ge=0)
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    n: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    logit_bias: Any = None
    ignore_eos: Any = None
    stop: Any = None
    stop_token_ids: Any = None

    def sampling(self, **overrides: Any) -> SamplingParams:
        given = {field: getattr(self, field) for field in _SAMPLING_FIELDS & self.model_fields_set}
        return read_sampling(given | overrides)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> Json:
        schema, known = handler(core_schema), SamplingParams.model_json_schema()["properties"]
        known["logit_bias"]["propertyNames"] = {"pattern": "^[0-9]+$"}
        known["stop"] = {"anyOf": [known["stop"]["items"], known["stop"]]}
        for field in _SAMPLING_FIELDS - {"max_tokens"}:
            handler.resolve_ref_schema(schema)["properties"][field] = {"anyOf": [known[field], {"type": "null"}]}
        return schema


class CompletionRequest(Options):
    prompt: Annotated[Any, WithJsonSchema(_PROMPT_SCHEMA)]
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = Field(None, description="It must equal `n`.")
    suffix: str | None = Field(None, description="It must be empty.")


class Usage(BaseModel, defer_build=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionLogprobs(BaseModel, defer_build=True):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(BaseModel, defer_build=True):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]


class CompletionResponse(BaseModel, defer_build=True):
    """Describes what `Completion.reply` builds as plain dicts."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage


class Exchange(ABC):
    """One request and its replies: what completions and chat have in common."""

    sampling: SamplingParams

    def __init__(self, asked: Options, id_prefix: str, kind: str, model: str) -> None:
        if asked.stream_options and not asked.stream:
            raise BadRequest("stream_options: it needs stream to be true.", "stream_options")
        self.model, self.stream, options = asked.model, bool(asked.stream), asked.stream_options
        self._counts = bool(options and options.continuous_usage_stats)
        self.streams_usage = bool(options and options.include_usage) or self._counts
        self._prompt_tokens: dict[int, int] = {}
        self._completion_tokens = 0
        name = f"{id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    @abstractmethod
    def requests(self, input_processor: InputProcessor) -> list[Request]: ...

    @abstractmethod
    def _choice(self, piece: OutputChunk) -> Json: ...

    def reply(self, pieces: list[OutputChunk], usage: tuple[int, int] | None = None) -> Json:
        """A whole reply or a chunk of a stream. `usage` is the prompt and completion tokens."""
        reply = {**self._head, "choices": [self._choice(piece) for piece in pieces]}
        if self._counts and not usage:
            self._prompt_tokens |= {piece.request.id: len(piece.request.prompt) for piece in pieces}
            self._completion_tokens += sum(len(piece.tokens) for piece in pieces)
            usage = sum(self._prompt_tokens.values()), self._completion_tokens
        if usage:
            reply["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
        elif self.streams_usage:
            reply["usage"] = None
        return reply


class Completion(Exchange):
    """Reads one request's body, and words its replies."""

    def __init__(self, body: Json, model: str, spellings: TokenBytes) -> None:
        asked, scoring = read_fields(CompletionRequest, body), {}
        if asked.logprobs is not None:
            scoring = {"logprobs": True, "prompt_logprobs": bool(asked.echo), "top_logprobs": asked.logprobs}
        self.prompts, self.sampling = _prompts(asked.prompt), asked.sampling(**scoring)
        if asked.suffix:
            raise BadRequest("suffix: filling in the middle is not supported. Leave it out.", "suffix")
        if asked.best_of not in (None, self.sampling.n):
            raise BadRequest("best_of: it must equal n. Ask for n choices with logprobs, and pick one.", "best_of")
        super().__init__(asked, "cmpl", "text_completion", model)
        self._echo, self._spellings = bool(asked.echo), spellings
        self._echoed: dict[int, int] = {}  # The length of the prompt's text, for each choice that has begun.

    def requests(self, input_processor: InputProcessor) -> list[Request]:
        return [input_processor.generation(prompt, self.sampling, self.stream) for prompt in self.prompts]

    def _choice(self, piece: OutputChunk) -> Json:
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
                "token_logprobs": [score and max(score[0], LOWEST_LOGPROB) for score in scores],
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
            top.setdefault(self._name(other), max(logprob, LOWEST_LOGPROB))
        return top

    def _name(self, token: int) -> str:
        return token_name(token, self._spellings.true_bytes(token))


def token_name(token: int, data: bytes) -> str:
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _prompts(given: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(token) is int for token in item))

    if given == []:
        raise BadRequest('prompt: the list is empty. Give at least one prompt; "" starts a new text.', "prompt")
    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise BadRequest("prompt: expected a text, a list of token ids, or a list of either.", "prompt")
