"""The handler of OpenAI's chat API, which gRPC and `LLM` also use."""

from __future__ import annotations

from functools import partial

from mtnlg.text.chat_fitting import fit_to_template
from mtnlg.text.template_traits import traits_of
from mtnlg_serve.engine.messages import Request
from mtnlg_serve.errors import BadRequest, bad_field
from mtnlg_serve.frontend.chat.message_parser import MessageDelta, MessageParser, ReplySyntax
from mtnlg_serve.frontend.chat.reasoning import thinking_after
from mtnlg_serve.frontend.chat.reply_grammar import reply_grammar
from mtnlg_serve.frontend.chat.tool_parser import ToolCallPart
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.fixed_fields import refuse_fields
from mtnlg_serve.frontend.input_processor import InputProcessor, read_fields
from mtnlg_serve.frontend.openai import chat_schemas as schemas
from mtnlg_serve.frontend.openai.chat_constraints import read_constraints
from mtnlg_serve.frontend.openai.chat_messages import plain_messages, plain_tools, template_options
from mtnlg_serve.frontend.openai.chat_request import ChatRequest
from mtnlg_serve.frontend.openai.completions import OpenAIHandler, token_name
from mtnlg_serve.frontend.openai.schemas import CompletionTokensDetails, Json, ReplyModel
from mtnlg_serve.frontend.output_processor import LOWEST_LOGPROB, OutputChunk, TokenUsage

_UNSUPPORTED = {
    "functions": "this server does not support it. Use tools.",
    "function_call": "this server does not support it. Use tool_choice.",
    "audio": "this server writes only text. Leave it out.",
    "moderation": "this server has no moderation model. Leave it out.",
    "web_search_options": "this server does not search. Give the model a tool that searches.",
}

_PROBE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Zq7"}]


class ChatHandler(OpenAIHandler):
    def __init__(self, body: Json, model: str, token_bytes: TokenBytes) -> None:
        self._params = params = read_fields(ChatRequest, refuse_fields(body, _UNSUPPORTED, (None, [], "none")))
        super().__init__(params, "chatcmpl", model)
        max_tokens = {params.max_tokens, params.max_completion_tokens} - {None}
        if len(max_tokens) > 1:
            raise bad_field("max_tokens", "it differs from max_completion_tokens. Give only one.")
        self.sampling = params.sampling(
            max_tokens=next(iter(max_tokens), None),
            logprobs=bool(params.logprobs),
            top_logprobs=params.top_logprobs or 0,
        )
        self._constraints, self._token_bytes = read_constraints(params), token_bytes
        self._syntax = ReplySyntax()
        self._parsers: dict[int, MessageParser] = {}
        self._started: set[int] = set()

    @property
    def reasoning_tokens(self) -> int:
        """Of all the choices, so far."""
        return sum(parser.reasoning_tokens for parser in self._parsers.values())

    def prompt(self, input_processor: InputProcessor) -> list[int]:
        """The prompt's tokens. Like `requests`, it is called in a thread."""
        return self._prompt(input_processor, plain_messages(self._params))

    def requests(self, input_processor: InputProcessor) -> list[Request]:
        """Renders the template, tokenizes and compiles the grammar, so the event loop calls it in a thread."""
        params, constraints, messages = self._params, self._constraints, plain_messages(self._params)
        prompt = self._prompt(input_processor, messages)
        continued = messages[-1]["content"] if params.continue_final_message else None
        thinking = thinking_after(input_processor, prompt, continued)
        lark = calls = None
        if constraints:
            if thinking and thinking.state == "possible" and not constraints.text_is_free:
                thinking = None
            form = traits_of(input_processor.template("messages")).call_form
            lark, calls = reply_grammar(constraints, form, thinking)
        request = input_processor.generation(prompt, self.sampling, self.stream, lark, "messages", model_defaults=True)
        if thinking:
            request.spelled_ids |= {
                token for text, token in input_processor.marker_ids.items() if text in thinking.form
            }
        is_exact = bool(constraints and constraints.content and constraints.content.schema is None)
        leading_space = not (continued or is_exact) and _space_precedes_reply(
            input_processor, self._token_bytes, prompt
        )
        self._syntax = ReplySyntax(thinking, calls, leading_space, is_exact)
        return [request]

    def _prompt(self, input_processor: InputProcessor, messages: list[Json]) -> list[int]:
        params, template = self._params, input_processor.template("messages")
        return input_processor.conversation(
            messages,
            "messages",
            plain_tools(params),
            prepare=partial(fit_to_template, template, may_call=params.tool_choice != "none"),
            truncate=self.sampling.truncate_prompt_tokens is not None,
            **template_options(params, template),
        )

    def reply(self, chunks: list[OutputChunk], usage: TokenUsage | None = None) -> ReplyModel:
        choices: list[ReplyModel] = list(map(self._chunk_choice if self.stream else self.choice, chunks))
        common = self._common_fields(chunks, usage)
        if counts := common.get("usage"):
            counts.completion_tokens_details = CompletionTokensDetails(reasoning_tokens=self.reasoning_tokens)
        if not self.stream:
            return schemas.ChatResponse(object="chat.completion", choices=choices, **common)
        # The first event opens every choice: the `openai` package miscounts one that first appears with tokens in it.
        if len(self._started) < self.sampling.n:
            for index in sorted(set(range(self.sampling.n)) - self._started):
                delta = self._delta(index, "")
                choices.append(schemas.ChatChunkChoice(index=index, delta=delta, logprobs=None, finish_reason=None))
        return schemas.ChatChunk(object="chat.completion.chunk", choices=choices, **common)

    def message_delta(self, chunk: OutputChunk) -> MessageDelta:
        """The parsers keep state, so pass each chunk once: here, or to `reply` or `choice`."""
        if chunk.index not in self._parsers:
            self._parsers[chunk.index] = MessageParser(self._syntax)
        return self._parsers[chunk.index].parse(chunk)

    def choice(self, chunk: OutputChunk) -> schemas.ChatChoice:
        """`chunk` is the whole output of a finished choice."""
        parsed = self.message_delta(chunk)
        message = schemas.ReplyMessage(role="assistant", content=_content(parsed), refusal=None)
        if parsed.reasoning:
            message.reasoning_content = parsed.reasoning
        if parsed.tool_calls:
            message.tool_calls = list(map(_tool_call, parsed.tool_calls))
        logprobs, reason = self._logprobs(chunk), parsed.finish_reason
        return schemas.ChatChoice(index=chunk.index, message=message, logprobs=logprobs, finish_reason=reason)

    def _chunk_choice(self, chunk: OutputChunk) -> schemas.ChatChunkChoice:
        parsed = self.message_delta(chunk)
        delta = self._delta(chunk.index, _content(parsed))
        if parsed.reasoning:
            delta.reasoning_content = parsed.reasoning
        if parsed.tool_calls:
            delta.tool_calls = list(map(_tool_call_delta, parsed.tool_calls))
        logprobs, reason = self._logprobs(chunk), parsed.finish_reason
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


def _content(parsed: MessageDelta) -> str | None:
    return parsed.content or (None if parsed.tool_calls else "")


def _tool_call(call: ToolCallPart) -> schemas.ToolCall:
    function = schemas.FunctionCall(name=call.name, arguments=call.arguments)
    return schemas.ToolCall(id=call.id, type="function", function=function)


def _tool_call_delta(part: ToolCallPart) -> schemas.ToolCallDelta:
    if not part.id:
        return schemas.ToolCallDelta(index=part.number, function=schemas.FunctionDelta(arguments=part.arguments))
    function = schemas.FunctionDelta(name=part.name, arguments=part.arguments)
    return schemas.ToolCallDelta(index=part.number, id=part.id, type="function", function=function)
