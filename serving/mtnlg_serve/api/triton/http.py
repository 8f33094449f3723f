"""Triton's HTTP routes for health and for generating."""

from __future__ import annotations

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.call import Call
from mtnlg_serve.api.transport.http_endpoint import Incoming, Json, Operation
from mtnlg_serve.api.triton.inference import VERSION, Inference, Tensor, check_model
from mtnlg_serve.errors import BadRequest, Unavailable


def triton_operations(service: AsyncEngine) -> list[Operation]:
    async def live(incoming: Incoming) -> Json:
        if service.failure.done():
            raise Unavailable(str(service.failure.result()))
        return {"live": True}

    async def ready(incoming: Incoming) -> Json:
        service.input_processor()
        return {"ready": True}

    async def model_ready(incoming: Incoming) -> Json:
        _check_path(service, incoming)
        return await ready(incoming)

    model = "/v2/models/{name:path}"
    return [
        Operation("GET", "/v2/health/live", "Whether no worker is lost", live, reply="Live", open=True),
        Operation("GET", "/v2/health/ready", "Whether the server can answer", ready, reply="Ready", open=True),
        Operation("GET", f"{model}/ready", "Whether the model can answer", model_ready, reply="Ready", open=True),
        Operation(
            "POST",
            f"{model}/generate",
            "Continue a text, as Triton does",
            partial(_generate, service, False),
            request="GenerateRequest",
            reply="GenerateReply",
            task="completions",
        ),
        Operation(
            "POST",
            f"{model}/generate_stream",
            "Continue a text in server-sent events, as Triton does",
            partial(_generate, service, True),
            request="GenerateRequest",
            event="GenerateReply",
            task="completions",
        ),
    ]


async def _generate(service: AsyncEngine, as_events: bool, incoming: Incoming) -> Json | None:
    _check_path(service, incoming)
    body = incoming.body
    name, parameters = body.pop("id", None), body.pop("parameters", None)
    if not isinstance(name, str | None):
        raise BadRequest("id: expected a string.")
    if not isinstance(parameters, dict | None):
        raise BadRequest("parameters: expected an object.")
    inference = Inference(service, [*body.items(), *(parameters or {}).items()], stream=as_events)
    if inference.stream and not as_events:
        raise BadRequest("stream: generate has one reply. Use generate_stream.")
    head = ({} if name is None else {"id": name}) | {"model_name": service.name, "model_version": VERSION}

    async def events(call: Call) -> AsyncIterator[list[Json]]:
        if inference.stream:
            async for pieces in call.stream():
                yield [head | _fields(inference.reply(call, pieces))]
        else:
            yield [head | _fields(inference.reply(call, await call.result()))]

    with await inference.start() as call:
        if not as_events:
            return head | _fields(inference.reply(call, await call.result()))
        await incoming.stream(events(call))
        return None


def _check_path(service: AsyncEngine, incoming: Incoming) -> None:
    name, _, version = incoming.path["name"].partition("/versions/")
    if incoming.path["name"] != service.name:
        check_model(service, name, version)


def _fields(tensors: list[Tensor]) -> dict[str, Any]:
    """As in Triton, a tensor is flattened, and one of a single entry is that entry."""
    return {name: values[0] if len(values) == 1 and name != "output_ids" else values for name, _, values in tensors}
