"""The `mtnlg.v1` gRPC service."""

from __future__ import annotations

from functools import partialmethod
from typing import Any

from google.protobuf.message import Message

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.request_group import RequestGroup
from mtnlg_serve.api.transport.body_limits import read_object
from mtnlg_serve.api.transport.grpc_handler import Write
from mtnlg_serve.engine.messages import Logprob, SamplingParams
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.capabilities import supported_tasks
from mtnlg_serve.frontend.input_processor import Prompt, validate
from mtnlg_serve.frontend.openai.chat import ChatHandler
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.embeddings import EmbeddingsReply
from mtnlg_serve.tasks.registry import TASKS
from mtnlg_serve.v1 import service_pb2 as messages

DESCRIPTOR = messages.DESCRIPTOR.services_by_name["LanguageModel"]

_FINISH_REASONS = {
    None: messages.FINISH_REASON_UNSPECIFIED,
    "stop": messages.FINISH_REASON_STOP,
    "length": messages.FINISH_REASON_LENGTH,
    "tool_calls": messages.FINISH_REASON_TOOL_CALLS,
}


class LanguageModel:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    async def ModelInfo(self, request: messages.ModelInfoRequest) -> messages.ModelInfoResponse:
        engine, input_processor = self._engine, self._engine.input_processor()
        engine.check_model(request.model)
        return messages.ModelInfoResponse(
            name=engine.name,
            context=input_processor.context,
            vocab_size=engine.config.vocab,
            has_chat_template=input_processor.is_chat_model,
            backend=engine.ready.result().description,
            tasks=supported_tasks(engine.config),
            labels=engine.config.labels,
        )

    async def Generate(self, request: messages.GenerateRequest) -> messages.GenerateResponse:
        with await self._generate(request, stream=False) as group:
            return self._generate_response(group, await group.result(), started=set())

    async def GenerateStream(self, request: messages.GenerateRequest, write: Write) -> None:
        started: set[int] = set()
        with await self._generate(request, stream=True) as group:
            async for chunks in group.stream():
                await write(self._generate_response(group, chunks, started))

    async def Chat(self, request: messages.ChatRequest) -> messages.ChatResponse:
        chat = ChatHandler(_chat_body(request), self._engine.name, self._engine.token_bytes)
        with await self._engine.chat(chat) as group:
            return self._chat_response(chat, group, await group.result())

    async def ChatStream(self, request: messages.ChatRequest, write: Write) -> None:
        chat = ChatHandler(_chat_body(request) | {"stream": True}, self._engine.name, self._engine.token_bytes)
        with await self._engine.chat(chat) as group:
            async for chunks in group.stream():
                await write(self._chat_response(chat, group, chunks))

    async def _run_task(self, task: str, response: type[Message], request: Message) -> Message:
        return response(**(await self._engine.run_task(TASKS[task], _fields(request))).model_dump())

    Answer = partialmethod(_run_task, "answer", messages.AnswerResponse)
    Choose = partialmethod(_run_task, "choose", messages.ChooseResponse)
    Reason = partialmethod(_run_task, "reason", messages.ReasonResponse)
    Summarize = partialmethod(_run_task, "summarize", messages.SummarizeResponse)
    Answers = partialmethod(_run_task, "answers", messages.AnswersResponse)
    Classify = partialmethod(_run_task, "classify", messages.ClassifyResponse)
    FillMask = partialmethod(_run_task, "fill-mask", messages.FillMaskResponse)

    async def Embed(self, request: messages.EmbedRequest) -> messages.EmbedResponse:
        if bool(request.texts) == bool(request.token_ids):
            raise bad_field("texts", "give either them or token_ids.")
        fields = _fields(request)
        fields["input"] = fields.pop("texts", None) or [each.get("ids", []) for each in fields.pop("token_ids")]
        reply = await self._engine.run_task(TASKS["embeddings"], fields)
        assert isinstance(reply, EmbeddingsReply)
        results = [each.model_dump(include={"embedding", "dropped_tokens"}) for each in reply.data]
        return messages.EmbedResponse(results=results, usage=messages.Usage(prompt_tokens=reply.usage.prompt_tokens))

    async def _generate(self, request: messages.GenerateRequest, stream: bool) -> RequestGroup:
        self._engine.check_model(request.model)
        if not request.WhichOneof("input"):
            raise bad_field("prompt", "set either it or prompt_token_ids.")
        prompt: Prompt = request.prompt if request.HasField("prompt") else list(request.prompt_token_ids.ids)
        return await self._engine.generate([prompt], validate(SamplingParams, _fields(request.sampling)), stream)

    def _generate_response(
        self, group: RequestGroup, chunks: list[OutputChunk], started: set[int]
    ) -> messages.GenerateResponse:
        response = messages.GenerateResponse(usage=_usage(group))
        for chunk in chunks:
            reason = _FINISH_REASONS[chunk.finish_reason]
            choice = response.choices.add(
                index=chunk.index, text=chunk.text, token_ids=chunk.tokens, finish_reason=reason
            )
            choice.logprobs.extend(map(self._logprob, chunk.tokens, chunk.logprobs))
            if chunk.request.sampling.prompt_logprobs and chunk.index not in started:
                started.add(chunk.index)
                choice.prompt_logprobs.extend(map(self._logprob, chunk.request.prompt, [None, *chunk.prompt_logprobs]))
        return response

    def _chat_response(
        self, chat: ChatHandler, group: RequestGroup, chunks: list[OutputChunk]
    ) -> messages.ChatResponse:
        response = messages.ChatResponse(usage=_usage(group))
        for chunk in chunks:
            content, calls, reason = chat.message_delta(chunk)
            choice = response.choices.add(
                index=chunk.index, content=content, token_ids=chunk.tokens, finish_reason=_FINISH_REASONS[reason]
            )
            for part in calls:
                choice.tool_calls.add(index=part.number, id=part.id, name=part.name, arguments=part.arguments)
            choice.logprobs.extend(map(self._logprob, chunk.tokens, chunk.logprobs))
        return response

    def _logprob(self, token: int, score: Logprob | None) -> messages.TokenLogprob:
        entry = messages.TokenLogprob(token_id=token, token=self._engine.token_bytes.raw(token))
        if score:
            entry.logprob = score[0]
            entry.top_logprobs.extend(self._logprob(other, (logprob, [])) for other, logprob in score[1])
        return entry


def _usage(group: RequestGroup) -> messages.Usage | None:
    if not group.exhausted:
        return None
    return messages.Usage(prompt_tokens=group.prompt_tokens, completion_tokens=group.completion_tokens)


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
    """The same request as an OpenAI chat body."""
    body = _fields(request)
    body |= body.pop("sampling", {})
    for message in body.get("messages", ()):
        message.setdefault("content", None if "tool_calls" in message else "")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {"id": call.get("id", ""), "function": {key: call.get(key, "") for key in ("name", "arguments")}}
                for call in calls
            ]
    for index, tool in enumerate(body.get("tools", ())):
        if "parameters" in tool:
            tool["parameters"] = read_object(tool["parameters"], "tools")
        body["tools"][index] = {"type": "function", "function": tool}
    if "tool_name" in body:
        body["tool_choice"] = {"type": "function", "function": {"name": body.pop("tool_name")}}
    if schema := body.pop("json_schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": read_object(schema, "json_schema")}}
    return body
