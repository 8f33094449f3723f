"""The `mtnlg.v1` gRPC service."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.call import Call
from mtnlg_serve.api.transport.body_limits import read_object
from mtnlg_serve.api.transport.grpc_handler import Write
from mtnlg_serve.engine.messages import Logprob
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.capabilities import tasks_of
from mtnlg_serve.frontend.input_processor import Prompt, read_sampling
from mtnlg_serve.frontend.openai.chat import Chat as OpenAIChat
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks import TASKS
from mtnlg_serve.tasks.embeddings import EmbeddingsReply
from mtnlg_serve.v1 import service_pb2 as messages

DESCRIPTOR = messages.DESCRIPTOR.services_by_name["LanguageModel"]

_FINISH_REASONS = {
    None: messages.FINISH_REASON_UNSPECIFIED,
    "stop": messages.FINISH_REASON_STOP,
    "length": messages.FINISH_REASON_LENGTH,
    "tool_calls": messages.FINISH_REASON_TOOL_CALLS,
}
_Response = TypeVar("_Response", bound=Message)


class LanguageModel:
    def __init__(self, service: AsyncEngine) -> None:
        self._service = service

    async def ModelInfo(self, request: messages.ModelInfoRequest) -> messages.ModelInfoResponse:
        service, input_processor = self._service, self._service.input_processor()
        service.check_model(request.model)
        return messages.ModelInfoResponse(
            name=service.name,
            context=input_processor.context,
            vocab_size=service.config.vocab,
            has_chat_template=input_processor.is_chat_model,
            backend=service.ready.result().description,
            tasks=tasks_of(service.config),
            labels=service.config.labels,
        )

    async def Generate(self, request: messages.GenerateRequest) -> messages.GenerateResponse:
        with await self._generate(request, stream=False) as call:
            return self._generated(call, await call.result(), begun=set())

    async def GenerateStream(self, request: messages.GenerateRequest, write: Write) -> None:
        begun: set[int] = set()
        with await self._generate(request, stream=True) as call:
            async for pieces in call.stream():
                await write(self._generated(call, pieces, begun))

    async def Chat(self, request: messages.ChatRequest) -> messages.ChatResponse:
        chat = OpenAIChat(_chat_body(request), self._service.name, self._service.spellings)
        with await self._service.chat(chat) as call:
            return self._said(chat, call, await call.result())

    async def ChatStream(self, request: messages.ChatRequest, write: Write) -> None:
        chat = OpenAIChat(_chat_body(request) | {"stream": True}, self._service.name, self._service.spellings)
        with await self._service.chat(chat) as call:
            async for pieces in call.stream():
                await write(self._said(chat, call, pieces))

    async def Answer(self, request: messages.AnswerRequest) -> messages.AnswerResponse:
        return await self._perform("answer", request, messages.AnswerResponse)

    async def Choose(self, request: messages.ChooseRequest) -> messages.ChooseResponse:
        return await self._perform("choose", request, messages.ChooseResponse)

    async def Reason(self, request: messages.ReasonRequest) -> messages.ReasonResponse:
        return await self._perform("reason", request, messages.ReasonResponse)

    async def Summarize(self, request: messages.SummarizeRequest) -> messages.SummarizeResponse:
        return await self._perform("summarize", request, messages.SummarizeResponse)

    async def Answers(self, request: messages.AnswersRequest) -> messages.AnswersResponse:
        return await self._perform("answers", request, messages.AnswersResponse)

    async def Classify(self, request: messages.ClassifyRequest) -> messages.ClassifyResponse:
        return await self._perform("classify", request, messages.ClassifyResponse)

    async def FillMask(self, request: messages.FillMaskRequest) -> messages.FillMaskResponse:
        return await self._perform("fill-mask", request, messages.FillMaskResponse)

    async def Embed(self, request: messages.EmbedRequest) -> messages.EmbedResponse:
        if bool(request.texts) == bool(request.token_ids):
            raise BadRequest("texts: give either them or token_ids.", "texts")
        fields = _fields(request)
        fields["input"] = fields.pop("texts", None) or [each.get("ids", []) for each in fields.pop("token_ids")]
        reply = await self._service.perform(TASKS["embeddings"], fields)
        assert isinstance(reply, EmbeddingsReply)
        results = [each.model_dump(include={"embedding", "dropped_tokens"}) for each in reply.data]
        return messages.EmbedResponse(results=results, usage=messages.Usage(prompt_tokens=reply.usage.prompt_tokens))

    async def _perform(self, task: str, request: Message, response: Callable[..., _Response]) -> _Response:
        return response(**(await self._service.perform(TASKS[task], _fields(request))).model_dump())

    async def _generate(self, request: messages.GenerateRequest, stream: bool) -> Call:
        self._service.check_model(request.model)
        if not request.WhichOneof("input"):
            raise BadRequest("prompt: set either it or prompt_token_ids.", "prompt")
        prompt: Prompt = request.prompt if request.HasField("prompt") else list(request.prompt_token_ids.ids)
        return await self._service.generate([prompt], read_sampling(_fields(request.sampling)), stream)

    def _generated(self, call: Call, pieces: list[OutputChunk], begun: set[int]) -> messages.GenerateResponse:
        response = messages.GenerateResponse(usage=_usage(call))
        for piece in pieces:
            reason = _FINISH_REASONS[piece.finish_reason]
            choice = response.choices.add(
                index=piece.index, text=piece.text, token_ids=piece.tokens, finish_reason=reason
            )
            choice.logprobs.extend(map(self._logprob, piece.tokens, piece.logprobs))
            if piece.request.sampling.prompt_logprobs and piece.index not in begun:
                begun.add(piece.index)
                choice.prompt_logprobs.extend(map(self._logprob, piece.request.prompt, [None, *piece.prompt_logprobs]))
        return response

    def _said(self, chat: OpenAIChat, call: Call, pieces: list[OutputChunk]) -> messages.ChatResponse:
        response = messages.ChatResponse(usage=_usage(call))
        for piece in pieces:
            content, calls, reason = chat.turn(piece)
            choice = response.choices.add(
                index=piece.index, content=content, token_ids=piece.tokens, finish_reason=_FINISH_REASONS[reason]
            )
            for part in calls:
                choice.tool_calls.add(index=part.number, id=part.id, name=part.name, arguments=part.arguments)
            choice.logprobs.extend(map(self._logprob, piece.tokens, piece.logprobs))
        return response

    def _logprob(self, token: int, score: Logprob | None) -> messages.TokenLogprob:
        entry = messages.TokenLogprob(token_id=token, token=self._service.spellings.true_bytes(token))
        if score:
            entry.logprob = score[0]
            entry.top_logprobs.extend(self._logprob(other, (logprob, [])) for other, logprob in score[1])
        return entry


def _usage(call: Call) -> messages.Usage | None:
    if not call.exhausted:
        return None
    return messages.Usage(prompt_tokens=call.prompt_tokens, completion_tokens=call.completion_tokens)


def _fields(message: Message) -> dict[str, Any]:
    """The fields that are set, as plain values."""
    fields: dict[str, Any] = {}
    for field, value in message.ListFields():
        if not field.is_repeated:
            fields[field.name] = _fields(value) if field.message_type else value
        elif field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = dict(value)
        else:
            fields[field.name] = list(map(_fields, value) if field.message_type else value)
    return fields


def _chat_body(request: messages.ChatRequest) -> dict[str, Any]:
    """The same request in OpenAI's shape."""
    body = _fields(request)
    body |= body.pop("sampling", {})
    for message in body.get("messages", ()):
        message.setdefault("content", None if "tool_calls" in message else "")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {"id": call.get("id", ""), "function": {key: call.get(key, "") for key in ("name", "arguments")}}
                for call in calls
            ]
    for place, tool in enumerate(body.get("tools", ())):
        if "parameters" in tool:
            tool["parameters"] = read_object(tool["parameters"], "tools")
        body["tools"][place] = {"type": "function", "function": tool}
    if "tool_name" in body:
        body["tool_choice"] = {"type": "function", "function": {"name": body.pop("tool_name")}}
    if schema := body.pop("json_schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": read_object(schema, "json_schema")}}
    return body
