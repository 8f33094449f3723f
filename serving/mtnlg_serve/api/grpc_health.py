"""gRPC's standard services: health and reflection."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.transport.grpc_handler import Write
from mtnlg_serve.errors import NotFound

HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
REFLECTION_V1 = "grpc.reflection.v1.ServerReflection"  # The same messages under the name that newer clients try first.

_Status = health_pb2.HealthCheckResponse


class Health:
    """Asks the engine on each call. grpc_health's own servicer stores a status, which could go stale."""

    def __init__(self, engine: AsyncEngine, services: Sequence[ServiceDescriptor]) -> None:
        self._engine, self._names = engine, {"", *(each.full_name for each in services)}

    async def Check(self, request: health_pb2.HealthCheckRequest) -> health_pb2.HealthCheckResponse:
        if request.service not in self._names:
            raise NotFound(f"service: leave it empty, or name one of {', '.join(sorted(self._names - {''}))}.")
        return self._status(request.service)

    async def Watch(self, request: health_pb2.HealthCheckRequest, write: Write) -> None:
        last = None
        async for _ in self._engine.changes():
            if (status := self._status(request.service)) != last:
                await write(last := status)

    def _status(self, name: str) -> health_pb2.HealthCheckResponse:
        if name not in self._names:
            return _Status(status=_Status.SERVICE_UNKNOWN)
        return _Status(status=_Status.SERVING if self._engine.serving else _Status.NOT_SERVING)


class Reflection:
    def __init__(self, services: Sequence[ServiceDescriptor]) -> None:
        pool = DescriptorPool()  # The services' own pools differ.
        for service in services:
            for file in (*service.file.dependencies, service.file):
                pool.AddSerializedFile(file.serialized_pb)
        self._stock = reflection.aio.ReflectionServicer([service.full_name for service in services], pool)

    async def ServerReflectionInfo(
        self, requests: AsyncIterator[reflection_pb2.ServerReflectionRequest], write: Write
    ) -> None:
        async for response in self._stock.ServerReflectionInfo(requests, None):
            await write(response)
