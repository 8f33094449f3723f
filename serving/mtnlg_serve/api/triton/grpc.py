"""The `inference.GRPCInferenceService` service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from importlib.metadata import version

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.request_group import RequestGroup
from mtnlg_serve.api.transport.grpc_handler import Write
from mtnlg_serve.api.transport.request_log import RequestLog
from mtnlg_serve.api.transport.statuses import message_of, status_of
from mtnlg_serve.api.triton import inference_pb2 as messages
from mtnlg_serve.api.triton import tensors
from mtnlg_serve.api.triton.inference import OUTPUTS, VERSION, Inference, Tensor, check_model
from mtnlg_serve.errors import BadRequest, Cancelled, UnknownModel

DESCRIPTOR = messages.DESCRIPTOR.services_by_name["GRPCInferenceService"]
PUBLIC_METHODS = ("ServerLive", "ServerReady", "ModelReady")

_MAX_UNSENT = 4096  # Requests of one stream whose replies its client has not read yet.
_STREAMED_ROUTE = f"/{DESCRIPTOR.full_name}/ModelStreamInfer/request"


class Triton:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    async def ServerLive(self, request: messages.ServerLiveRequest) -> messages.ServerLiveResponse:
        return messages.ServerLiveResponse(live=not self._engine.failure.done())

    async def ServerReady(self, request: messages.ServerReadyRequest) -> messages.ServerReadyResponse:
        return messages.ServerReadyResponse(ready=self._engine.serving)

    async def ServerMetadata(self, request: messages.ServerMetadataRequest) -> messages.ServerMetadataResponse:
        extensions = ["generate", "model_configuration", "parameters"]
        return messages.ServerMetadataResponse(name="mtnlg", version=version("mtnlg"), extensions=extensions)

    async def RepositoryIndex(self, request: messages.RepositoryIndexRequest) -> messages.RepositoryIndexResponse:
        if request.repository_name:
            raise BadRequest("repository_name: this server has one model and no repositories. Leave it out.")
        response, serving = messages.RepositoryIndexResponse(), self._engine.serving
        if serving or not request.ready:
            response.models.add(name=self._engine.name, version=VERSION, state="READY" if serving else "UNAVAILABLE")
        return response

    async def ModelReady(self, request: messages.ModelReadyRequest) -> messages.ModelReadyResponse:
        try:
            check_model(self._engine, request.name, request.version)
        except UnknownModel:
            return messages.ModelReadyResponse(ready=False)
        return messages.ModelReadyResponse(ready=self._engine.serving)

    async def ModelMetadata(self, request: messages.ModelMetadataRequest) -> messages.ModelMetadataResponse:
        check_model(self._engine, request.name, request.version)
        response = messages.ModelMetadataResponse(name=self._engine.name, versions=[VERSION], platform="mtnlg")
        for datatype, names in tensors.INPUTS.items():
            for name in names:
                response.inputs.add(name=name, datatype=datatype, shape=[-1 if name in tensors.LISTS else 1])
        for name, (datatype, shape) in OUTPUTS.items():
            response.outputs.add(name=name, datatype=datatype, shape=shape)
        return response

    async def ModelConfig(self, request: messages.ModelConfigRequest) -> messages.ModelConfigResponse:
        def data_type(tensor: messages.ModelMetadataResponse.TensorMetadata) -> str:
            return "TYPE_" + tensor.datatype.replace("BYTES", "STRING")

        metadata = await self.ModelMetadata(messages.ModelMetadataRequest(name=request.name, version=request.version))
        config = messages.ModelConfig(name=metadata.name, platform="mtnlg", backend="mtnlg")
        config.model_transaction_policy.decoupled = True
        for tensor in metadata.inputs:
            config.input.add(name=tensor.name, data_type=data_type(tensor), dims=tensor.shape, optional=True)
        for tensor in metadata.outputs:
            config.output.add(name=tensor.name, data_type=data_type(tensor), dims=tensor.shape)
        return messages.ModelConfigResponse(config=config)

    async def ModelInfer(self, request: messages.ModelInferRequest) -> messages.ModelInferResponse:
        if tensors.is_stop(request):
            raise BadRequest("stop: it cancels a request of the same stream. Here, cancel the call itself.")
        inference, seconds = _read(self._engine, request)
        if inference.stream:
            raise BadRequest("stream: ModelInfer has one reply. Use ModelStreamInfer.")
        with await inference.start() as group:
            group.set_deadline(seconds)
            outputs = inference.reply(group, await group.result())
        response = messages.ModelInferResponse(model_name=self._engine.name, model_version=VERSION, id=request.id)
        tensors.write(response, outputs)
        return response

    async def ModelStreamInfer(self, requests: AsyncIterator[messages.ModelInferRequest], write: Write) -> None:
        await _Stream(self._engine, write).serve(requests)


class _Stream:
    """Runs a stream's requests concurrently. Each gets exactly one reply that is marked as final."""

    def __init__(self, engine: AsyncEngine, write: Write) -> None:
        self._engine, self._write = engine, write
        self._write_lock = asyncio.Lock()  # gRPC allows one write at a time.
        self._open: dict[asyncio.Task[None], tuple[str, RequestGroup]] = {}

    async def serve(self, requests: AsyncIterator[messages.ModelInferRequest]) -> None:
        try:
            async for request in requests:
                await self._admit(request)
                if len(self._open) >= _MAX_UNSENT:
                    await asyncio.wait(self._open, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*self._open)
        finally:
            for task, (_, group) in self._open.items():
                task.cancel()
                group.close()

    async def _admit(self, request: messages.ModelInferRequest) -> None:
        log = RequestLog(self._engine.metrics, "grpc", request.id)
        try:
            if tensors.is_stop(request):
                # An id that is not open has just had its final reply, and must not get a second.
                for name, group in self._open.values():
                    if name == request.id:
                        group.fail(Cancelled("The client has asked to stop."))
                return
            inference, seconds = _read(self._engine, request)
            group = await inference.start()
        except MtnlgError as error:
            log.end(_STREAMED_ROUTE, status_of(error).grpc)
            await self._send(request.id, [], final=True, error=error)
            return
        group.set_deadline(seconds)
        task = asyncio.create_task(self._stream_responses(request.id, inference, group, log))
        self._open[task] = request.id, group
        task.add_done_callback(self._open.pop)

    async def _stream_responses(self, name: str, inference: Inference, group: RequestGroup, log: RequestLog) -> None:
        status = "CANCELLED"
        try:
            with group:
                if inference.stream:
                    async for chunks in group.stream():
                        if group.exhausted:
                            break
                        await self._send(name, inference.reply(group, chunks), final=False)
                else:
                    chunks = await group.result()
                await self._send(name, inference.reply(group, chunks), final=True)
            status = "OK"
        except Cancelled:
            await self._send(name, inference.reply(group, [], cancelled=True), final=True)
        except Exception as error:
            log.report(error)
            status = status_of(error).grpc
            await self._send(name, [], final=True, error=error)
        finally:
            log.end(_STREAMED_ROUTE, status)

    async def _send(self, name: str, outputs: list[Tensor], final: bool, error: Exception | None = None) -> None:
        message = messages.ModelStreamInferResponse()
        response = message.infer_response
        response.model_name, response.model_version, response.id = self._engine.name, VERSION, name
        response.parameters["triton_final_response"].bool_param = final
        tensors.write(response, outputs)
        if error:  # tritonclient exposes only the message.
            message.error_message = f"[request id: {name}] " * bool(name) + message_of(error)
        async with self._write_lock:
            await self._write(message)


def _read(engine: AsyncEngine, request: messages.ModelInferRequest) -> tuple[Inference, float | None]:
    """The request, and its timeout in seconds."""
    check_model(engine, request.model_name, request.model_version)
    fields, seconds = [], None
    for name, value in tensors.read_fields(request):
        if name == "timeout":
            if type(value) is not int or value < 0:
                raise BadRequest("timeout: expected a whole number of microseconds.")
            seconds = value / 1e6 or None
        elif name != "triton_enable_empty_final_response":  # It asks for a final marker, which always comes.
            fields.append((name, value))
    return Inference(engine, fields, [output.name for output in request.outputs], stream=False), seconds
