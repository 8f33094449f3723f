"""The handler of OpenAI's chat API, which gRPC and `LLM` also use."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mtnlg_serve.engine.messages import Request
from mtnlg_serve.engine.sampling.grammar_check import check_grammar
from mtnlg_serve.errors import BadRequest, bad_field
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.input_processor import InputProcessor, read_fields
from mtnlg_serve.frontend.openai import chat_schemas as schemas
from mtnlg_serve.frontend.openai.chat_grammar import reply_grammar
from mtnlg_serve.frontend.openai.chat_messages import template_inputs
from mtnlg_serve.frontend.openai.completions import OpenAIHandler, token_name
from mtnlg_serve.frontend.openai.schemas import Json, ReplyModel
from mtnlg_serve.frontend.output_processor import LOWEST_LOGPROB, OutputChunk
from mtnlg_serve.frontend.tool_parser import ToolCallParser, ToolCallPart

_UNSUPPORTED = {
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    **dict.fromkeys(
        ("audio", "metadata", "prediction", "prompt_cache_key", "verbosity", "web_search_options"),
        "Leave it out.",
    ),
}

_PROBE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Zq7"}]


@dataclass(slots=True)
class MessageDelta:
    """What one chunk adds to the assistant's message, independent of the protocol."""

    content: str
    tool_calls: list[ToolCallPart]
    finish_reason: schemas.ChatFinishReason | None
    reasoning: str = ""
    stop_string: str | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.content, self.tool_calls, self.finish_reason))


class ChatHandler(OpenAIHandler):
    def __init__(self, body: Json, model: str, token_bytes: TokenBytes) -> None:
        for field, advice in _UNSUPPORTED.items():
            if body.get(field) is not None:
                raise bad_field(field, f"this server does not support it. {advice}")
        self._params = params = read_fields(schemas.ChatRequest, body)
        super().__init__(params, "chatcmpl", model)
        max_tokens = {params.max_tokens, params.max_completion_tokens} - {None}
        if len(max_tokens) > 1:
            raise bad_field("max_tokens", "it differs from max_completion_tokens. Give only one.")
        self.sampling = params.sampling(
            max_tokens=next(iter(max_tokens), None),
            logprobs=bool(params.logprobs),
            top_logprobs=params.top_logprobs or 0,
        )
        self._grammar = reply_grammar(params)
        self._token_bytes, self.reasoning_tokens = token_bytes, 0
        self._parsers: dict[int, ToolCallParser] = {}
        self._started: set[int] = set()
        self._space_is_due: set[int] = set()  # Choices with no text yet, whose first space is not part of the message.

    def prompt(self, input_processor: InputProcessor) -> list[int]:
        messages, tools = template_inputs(self._params, input_processor.template("messages"))
        return input_processor.conversation(messages, "messages", tools)

    def requests(self, input_processor: InputProcessor) -> list[Request]:
        """Renders the template, tokenizes and compiles the grammar, so the event loop calls it in a thread."""
        prompt = self.prompt(input_processor)
        grammar = self._grammar.lark if self._grammar else None
        request = input_processor.generation(
            prompt, self.sampling, self.stream, grammar, "messages", model_defaults=True
        )
        if self._grammar:
            check_grammar(self._grammar.lark, self._grammar.field)
        if _space_precedes_reply(input_processor, self._token_bytes, request.prompt):
            self._space_is_due = set(range(self.sampling.n))
        return [request]

    def reply(self, chunks: list[OutputChunk], usage: tuple[int, int] | None = None) -> ReplyModel:
        common = self._common_fields(chunks, usage)
        if not self.stream:
            return schemas.ChatResponse(object="chat.completion", choices=list(map(self.choice, chunks)), **common)
        choices = [self._chunk_choice(chunk) for chunk in chunks]
        # The first event opens every choice: the `openai` package miscounts one that first appears with tokens in it.
        if len(self._started) < self.sampling.n:
            for index in sorted(set(range(self.sampling.n)) - self._started):
                delta = self._delta(index, "")
                choices.append(schemas.ChatChunkChoice(index=index, delta=delta, logprobs=None, finish_reason=None))
        return schemas.ChatChunk(object="chat.completion.chunk", choices=choices, **common)

    def message_delta(self, chunk: OutputChunk) -> MessageDelta:
        """The tool parser keeps state, so pass each chunk once: here, or to `reply` or `choice`."""
        reason: schemas.ChatFinishReason | None = None
        if chunk.finish_reason:
            reason = "stop" if chunk.finish_reason == "stop" else "length"
        text = chunk.text
        if text and chunk.index in self._space_is_due:
            self._space_is_due.remove(chunk.index)
            text = text.removeprefix(" ")
        if not (self._grammar and self._grammar.has_calls):
            return MessageDelta(text, [], reason)
        if chunk.index not in self._parsers:
            self._parsers[chunk.index] = ToolCallParser(self._grammar.text_before_calls)
        parser = self._parsers[chunk.index]
        content, calls = parser.parse(text, last=reason is not None)
        return MessageDelta(content, calls, "tool_calls" if reason == "stop" and parser.calls_are_complete else reason)

    def choice(self, chunk: OutputChunk) -> schemas.ChatChoice:
        """`chunk` is the whole output of a finished choice."""
        content, calls, reason = self.message_delta(chunk)
        message = schemas.ReplyMessage(role="assistant", content=content or (None if calls else ""), refusal=None)
        if calls:
            message.tool_calls = list(map(_tool_call, calls))
        logprobs = self._logprobs(chunk)
        return schemas.ChatChoice(index=chunk.index, message=message, logprobs=logprobs, finish_reason=reason)

    def _chunk_choice(self, chunk: OutputChunk) -> schemas.ChatChunkChoice:
        content, calls, reason = self.message_delta(chunk)
        delta = self._delta(chunk.index, content or (None if calls else ""))
        if calls:
            delta.tool_calls = list(map(_tool_call_delta, calls))
        logprobs = self._logprobs(chunk)
        return schemas.ChatChunkChoice(index=chunk.index, delta=delta, logprobs=logprobs, finish_reason=reason)

    def _delta(self, index: int, content: str | None) -> schemas.Delta:
        if index in self._started:
            return schemas.Delta(content=content)
        self._started.add(index)
        return schemas.Delta(role="assistant", content=content, refusal=None)

    def _logprobs(self, chunk: OutputChunk) -> schemas.ChatLogprobs | None:
        if not self.sampling.logprobs:
            return None
        content = [
            schemas.ChosenLogprob(**self._token(token, logprob), top_logprobs=[self._token(*other) for other in top])
            for token, (logprob, top) in zip(chunk.tokens, chunk.logprobs, strict=True)
            if token not in chunk.request.stop_ids  # So that the bytes concatenate to the text.
        ]
        return schemas.ChatLogprobs(content=content, refusal=None)

    def _token(self, token: int, logprob: float) -> schemas.TokenLogprob:
        data = self._token_bytes.raw(token)
        return {"token": token_name(token, data), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}


def _space_precedes_reply(input_processor: InputProcessor, token_bytes: TokenBytes, prompt: list[int]) -> bool:
    """Whether the tokenizer's decoder drops a text's first space, or a past reply gets a space that `prompt` lacks."""
    tokenizer = input_processor.tokenizer("messages")
    word = tokenizer.encode(" a")
    if word and b"".join(map(token_bytes.raw, word)) == b" " + tokenizer.decode(word).encode():
        return True
    try:
        spelt = b"".join(map(token_bytes.raw, input_processor.conversation(_PROBE, "messages")))
    except BadRequest:  # The template wants other messages.
        return False
    return b" " + _PROBE[1]["content"].encode() in spelt and not token_bytes.raw(prompt[-1]).endswith(b" ")


def _tool_call(call: ToolCallPart) -> schemas.ToolCall:
    function = schemas.FunctionCall(name=call.name, arguments=call.arguments)
    return schemas.ToolCall(id=call.id, type="function", function=function)


def _tool_call_delta(part: ToolCallPart) -> schemas.ToolCallDelta:
    if not part.id:
        return schemas.ToolCallDelta(index=part.number, function=schemas.FunctionDelta(arguments=part.arguments))
    function = schemas.FunctionDelta(name=part.name, arguments=part.arguments)
    return schemas.ToolCallDelta(index=part.number, id=part.id, type="function", function=function)
