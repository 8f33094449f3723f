"""OpenAI's chat API, shaped like `Completion`.

    chat = Chat(body, model_name, spellings)  # Raises BadRequest. The caller checks `chat.model`.
    requests = chat.requests(intake)  # Renders, tokenizes and compiles: an event loop calls it in a thread.
    chat.reply(pieces, usage)  # The whole reply; or, if `chat.stream`, a chunk for pieces as they come.
    chat.turn(piece)  # The same with no transport's shape. Give each piece to `reply` or to `turn`, once.

`ChatRequest` and `ChatResponse` in `chat_shapes`, like `CompletionRequest` and `CompletionResponse` in `completions`,
give the JSON schemas.
"""

from __future__ import annotations

from typing import NamedTuple

from mtnlg_serve.engine.messages import Request
from mtnlg_serve.engine.sampling.grammar_check import check_grammar
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.input_processor import InputProcessor, read_fields
from mtnlg_serve.frontend.openai.chat_grammar import reply_grammar
from mtnlg_serve.frontend.openai.chat_messages import history
from mtnlg_serve.frontend.openai.chat_schemas import ChatFinishReason, ChatRequest
from mtnlg_serve.frontend.openai.completions import LOWEST_LOGPROB, Exchange, Json, token_name
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.frontend.tool_parser import CallPart, CallReader

_UNSUPPORTED = {
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    **dict.fromkeys(
        ("audio", "metadata", "prediction", "prompt_cache_key", "reasoning_effort", "verbosity", "web_search_options"),
        "Leave it out.",
    ),
}


class Turn(NamedTuple):
    """What one piece adds to the assistant's message. For a whole reply, that is all of it."""

    content: str
    tool_calls: list[CallPart]
    finish_reason: ChatFinishReason | None


class Chat(Exchange):
    """Reads one request's body, and words its replies."""

    def __init__(self, body: Json, model: str, spellings: TokenBytes) -> None:
        for field, advice in _UNSUPPORTED.items():
            if body.get(field) is not None:
                raise BadRequest(f"{field}: this server does not support it. {advice}", field)
        self._asked = asked = read_fields(ChatRequest, body)
        super().__init__(asked, "chatcmpl", "chat.completion.chunk" if asked.stream else "chat.completion", model)
        limits = {asked.max_tokens, asked.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise BadRequest("max_tokens: it differs from max_completion_tokens. Give only one.", "max_tokens")
        self.sampling = asked.sampling(
            max_tokens=next(iter(limits), None), logprobs=bool(asked.logprobs), top_logprobs=asked.top_logprobs or 0
        )
        self._grammar = reply_grammar(asked)
        self._spellings = spellings
        self._readers: dict[int, CallReader] = {}
        self._begun: set[int] = set()

    def requests(self, input_processor: InputProcessor) -> list[Request]:
        messages, tools = history(self._asked, input_processor.template("messages").knows_tools)
        prompt = input_processor.conversation(messages, "messages", tools)
        grammar = self._grammar
        request = input_processor.generation(
            prompt, self.sampling, self.stream, grammar.lark if grammar else None, "messages"
        )
        if grammar:
            check_grammar(grammar.lark, grammar.field)
        return [request]

    def reply(self, pieces: list[OutputChunk], usage: tuple[int, int] | None = None) -> Json:
        reply = super().reply(pieces, usage)
        # The first chunk opens every choice: the `openai` package miscounts one that first appears with tokens in it.
        if len(self._begun) < self.sampling.n:
            for index in sorted(set(range(self.sampling.n)) - self._begun):
                delta = {"role": "assistant", "content": "", "refusal": None}
                reply["choices"].append({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
                self._begun.add(index)
        return reply

    def turn(self, piece: OutputChunk) -> Turn:
        reason: ChatFinishReason | None = None
        if piece.finish_reason:
            reason = "stop" if piece.finish_reason == "stop" else "length"
        if not (self._grammar and self._grammar.has_calls):
            return Turn(piece.text, [], reason)
        if piece.index not in self._readers:
            self._readers[piece.index] = CallReader(self._grammar.text_before_calls)
        reader = self._readers[piece.index]
        content, calls = reader.read(piece.text, last=reason is not None)
        return Turn(content, calls, "tool_calls" if reason == "stop" and reader.calls_are_whole else reason)

    def _choice(self, piece: OutputChunk) -> Json:
        content, calls, reason = self.turn(piece)
        message: Json = {"content": content or (None if calls else "")}
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            message = {"role": "assistant", **message, "refusal": None}
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        logprobs = None
        if self.sampling.logprobs:
            chosen = [
                {**self._token(token, logprob), "top_logprobs": [self._token(*other) for other in top]}
                for token, (logprob, top) in zip(piece.tokens, piece.logprobs, strict=True)
                if token not in piece.request.stop_ids  # So that the bytes join up to the text.
            ]
            logprobs = {"content": chosen, "refusal": None}
        key = "delta" if self.stream else "message"
        return {"index": piece.index, key: message, "logprobs": logprobs, "finish_reason": reason}

    def _call(self, call: CallPart) -> Json:
        place = {"index": call.number} if self.stream else {}
        if not call.id:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id, "type": "function", "function": function}

    def _token(self, token: int, logprob: float) -> Json:
        data = self._spellings.true_bytes(token)
        return {"token": token_name(token, data), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}
