"""The `mtnlg.v1` gRPC service."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import NoReturn

import grpc

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.intake import Prompt, read_sampling
from mtnlg_serve.api.service import Call, Service
from mtnlg_serve.api.transcript import Piece
from mtnlg_serve.engine.messages import Logprob
from mtnlg_serve.errors import BadRequest, Overloaded, Unavailable, UnknownModel
from mtnlg_serve.v1 import service_pb2 as messages
from mtnlg_serve.v1 import service_pb2_grpc as stubs

_STATUSES: list[tuple[type[MtnlgError], grpc.StatusCode]] = [
    (UnknownModel, grpc.StatusCode.NOT_FOUND),
    (BadRequest, grpc.StatusCode.INVALID_ARGUMENT),
    (Overloaded, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (Unavailable, grpc.StatusCode.UNAVAILABLE),
    (MtnlgError, grpc.StatusCode.INTERNAL),
]
_FINISH_REASONS = {"stop": messages.FINISH_REASON_STOP, "length": messages.FINISH_REASON_LENGTH}

_Context = grpc.aio.ServicerContext


def build_server(service: Service) -> grpc.aio.Server:
    # By default gRPC would silently share a port with another server.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    stubs.add_LanguageModelServicer_to_server(_LanguageModel(service), server)
    return server


class _LanguageModel(stubs.LanguageModelServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: messages.GenerateRequest, context: _Context) -> messages.GenerateResponse:
        try:
            with await self._start(request, stream=False) as call:
                return self._response(call, await call.result(), begun=set())
        except MtnlgError as error:
            await _abort(context, error)

    async def GenerateStream(
        self, request: messages.GenerateRequest, context: _Context
    ) -> AsyncIterator[messages.GenerateResponse]:
        begun: set[int] = set()
        try:
            with await self._start(request, stream=True) as call:
                # A cancelled call may leave this generator suspended, and so never reach the end of the block.
                context.add_done_callback(lambda _: self._service.drop(call))  # type: ignore[arg-type]
                async for pieces in call.stream():
                    yield self._response(call, pieces, begun)
        except MtnlgError as error:
            await _abort(context, error)

    async def _start(self, request: messages.GenerateRequest, stream: bool) -> Call:
        self._service.check_model(request.model)
        if not request.WhichOneof("input"):
            raise BadRequest("prompt: set either it or prompt_token_ids.", "prompt")
        prompt: Prompt = request.prompt if request.HasField("prompt") else list(request.prompt_token_ids.ids)
        options = {
            field.name: dict(value) if field.message_type else list(value) if field.is_repeated else value
            for field, value in request.sampling.ListFields()
        }
        return await self._service.generate([prompt], read_sampling(options), stream)

    def _response(self, call: Call, pieces: list[Piece], begun: set[int]) -> messages.GenerateResponse:
        response = messages.GenerateResponse()
        for piece in pieces:
            choice = response.choices.add(index=piece.index, text=piece.text, token_ids=piece.tokens)
            if piece.finish_reason:
                choice.finish_reason = _FINISH_REASONS[piece.finish_reason]
            choice.logprobs.extend(map(self._logprob, piece.tokens, piece.logprobs))
            if piece.request.sampling.prompt_logprobs and piece.index not in begun:
                begun.add(piece.index)
                choice.prompt_logprobs.extend(map(self._logprob, piece.request.prompt, [None, *piece.prompt_logprobs]))
        if call.exhausted:
            response.usage.prompt_tokens, response.usage.completion_tokens = call.prompt_tokens, call.completion_tokens
        return response

    def _logprob(self, token: int, score: Logprob | None) -> messages.TokenLogprob:
        entry = messages.TokenLogprob(token_id=token, token=self._service.spellings.true_bytes(token))
        if score:
            entry.logprob = score[0]
            entry.top_logprobs.extend(self._logprob(other, (logprob, [])) for other, logprob in score[1])
        return entry


async def _abort(context: _Context, error: MtnlgError) -> NoReturn:
    await context.abort(next(status for kind, status in _STATUSES if isinstance(error, kind)), str(error))
