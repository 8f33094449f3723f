"""Triton's HTTP routes for health and for generating."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, GetJsonSchemaHandler

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.transport.http_endpoint import HttpRequest, Operation, Reply
from mtnlg_serve.api.transport.statuses import escape_surrogates
from mtnlg_serve.api.triton.inference import ALIASES, VERSION, Inference, Inputs, Tensor, check_model
from mtnlg_serve.errors import BadRequest, Unavailable
from mtnlg_serve.frontend.openai.schemas import SAMPLING_FIELDS, Json, OpenAIRequest, ReplyModel
from mtnlg_serve.frontend.output_processor import OutputChunk


class Live(ReplyModel, extra="forbid"):
    live: Literal[True]


class Ready(ReplyModel, extra="forbid"):
    ready: Literal[True]


class GenerateRequest(BaseModel, defer_build=True):
    """For OpenAPI only: `Inference` does the validation, since any field may also be in `parameters`."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> Json:
        text, null, openai = {"type": "string"}, {"type": "null"}, OpenAIRequest.model_json_schema()["properties"]
        fields = Inputs.model_json_schema()["properties"] | {name: openai[name] for name in sorted(SAMPLING_FIELDS)}
        fields |= {alias: fields[name] for alias, name in ALIASES.items()}
        fields["stop_words"] = {"type": ["string", "array"], "items": text}
        fields["sampling_parameters"] = text | {"contentMediaType": "application/json"}
        fields = {name: {"anyOf": [field, null]} for name, field in fields.items()}
        parameters = {"type": ["object", "null"], "properties": fields, "additionalProperties": False}
        return {
            "type": "object",
            "description": "It needs either `text_input` or `input_ids`.",
            "examples": [{"text_input": "Once upon a time", "parameters": {"max_tokens": 8}}],
            "properties": {"id": {"anyOf": [text, null]}, "parameters": parameters, **fields},
            "additionalProperties": False,
        }


class GenerateReply(ReplyModel, extra="forbid"):
    """With several choices, an output is a list with an entry for each."""

    id: str = ""
    model_name: str
    model_version: str
    text_output: str | list[str]
    finish_reason: str | Sequence[str] = ()
    cumulative_logprob: float | Sequence[float] = ()
    logprobs: str | Sequence[str] = ()
    num_input_tokens: int = 0
    num_output_tokens: int | Sequence[int] = ()
    output_ids: Sequence[int] = ()
    sequence_length: int | Sequence[int] = ()


def triton_operations(engine: AsyncEngine) -> list[Operation]:
    async def live(request: HttpRequest) -> Live:
        if engine.failure.done():
            raise Unavailable(str(engine.failure.result()))
        return Live(live=True)

    async def ready(request: HttpRequest) -> Ready:
        engine.input_processor()
        return Ready(ready=True)

    async def model_ready(request: HttpRequest) -> Ready:
        _check_path(engine, request)
        return await ready(request)

    model, post = "/v2/models/{name:path}", partial(Operation, "POST", request=GenerateRequest, task="completions")
    generate, stream = partial(_generate, engine, False), partial(_generate, engine, True)
    stream_summary = "Continue a text in server-sent events, as Triton does"
    return [
        Operation("GET", "/v2/health/live", "Whether no worker is lost", live, reply=Live, public=True),
        Operation("GET", "/v2/health/ready", "Whether the server can answer", ready, reply=Ready, public=True),
        Operation("GET", f"{model}/ready", "Whether the model can answer", model_ready, reply=Ready, public=True),
        post(f"{model}/generate", "Continue a text, as Triton does", generate, reply=GenerateReply),
        post(f"{model}/generate_stream", stream_summary, stream, event=GenerateReply),
    ]


async def _generate(engine: AsyncEngine, as_events: bool, request: HttpRequest) -> Reply:
    _check_path(engine, request)
    body = request.body
    name, parameters = body.pop("id", None), body.pop("parameters", None)
    if not isinstance(name, str | None):
        raise BadRequest("id: expected a string.")
    if not isinstance(parameters, dict | None):
        raise BadRequest("parameters: expected an object.")
    inference = Inference(engine, [*body.items(), *(parameters or {}).items()], requested=(), stream=as_events)
    if inference.stream and not as_events:
        raise BadRequest("stream: generate has one reply. Use generate_stream.")
    header = {} if name is None else {"id": escape_surrogates(name)}

    def reply(chunks: list[OutputChunk]) -> GenerateReply:
        outputs = _flattened(inference.reply(group, chunks))
        return GenerateReply(model_name=engine.name, model_version=VERSION, **header, **outputs)

    async def events() -> AsyncIterator[list[GenerateReply]]:
        if inference.stream:
            async for chunks in group.stream():
                yield [reply(chunks)]
        else:
            yield [reply(await group.result())]

    with await inference.start() as group:
        if not as_events:
            return reply(await group.result())
        await request.stream(events())
        return None


def _check_path(engine: AsyncEngine, request: HttpRequest) -> None:
    name, _, version = request.path["name"].partition("/versions/")
    if request.path["name"] != engine.name:
        check_model(engine, name, version)


def _flattened(tensors: list[Tensor]) -> dict[str, Any]:
    """As in Triton, tensors become flat lists, and one with a single element becomes a scalar."""
    return {name: values[0] if len(values) == 1 and name != "output_ids" else values for name, _, values in tensors}
