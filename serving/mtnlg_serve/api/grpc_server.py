"""The gRPC server and its services."""

from __future__ import annotations

from functools import partial

import grpc

from mtnlg_serve.api import grpc_health, grpc_servicer
from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.transport.auth import AuthConfig
from mtnlg_serve.api.transport.body_limits import MAX_BODY_BYTES
from mtnlg_serve.api.transport.grpc_handler import service_handler
from mtnlg_serve.api.triton import grpc as triton

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # By default gRPC would silently share a port with another server.
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
]


def build_server(engine: AsyncEngine, auth: AuthConfig) -> grpc.aio.Server:
    models = [grpc_servicer.DESCRIPTOR, triton.DESCRIPTOR]
    reflection = grpc_health.Reflection([*models, grpc_health.HEALTH, grpc_health.REFLECTION])
    handler = partial(service_handler, auth=auth, metrics=engine.metrics)
    handlers = [
        handler(grpc_servicer.DESCRIPTOR, grpc_servicer.LanguageModel(engine)),
        handler(triton.DESCRIPTOR, triton.Triton(engine), public_methods=triton.PUBLIC_METHODS),
        handler(grpc_health.HEALTH, grpc_health.Health(engine, models), public_methods=("Check", "Watch")),
        handler(grpc_health.REFLECTION, reflection),
        handler(grpc_health.REFLECTION, reflection, name=grpc_health.REFLECTION_V1),
    ]
    return grpc.aio.server(handlers=handlers, options=_OPTIONS)
