"""The gRPC server and its services."""

from __future__ import annotations

from functools import partial

import grpc

from mtnlg_serve.api import discovery, language_model
from mtnlg_serve.api.access import Access
from mtnlg_serve.api.bodies import MAX_BODY_BYTES
from mtnlg_serve.api.rpc import service_handler
from mtnlg_serve.api.service import Service
from mtnlg_serve.api.triton import grpc as triton

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # By default gRPC would silently share a port with another server.
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
]


def build_server(service: Service, access: Access) -> grpc.aio.Server:
    models = [language_model.DESCRIPTOR, triton.DESCRIPTOR]
    reflection = discovery.Reflection([*models, discovery.HEALTH, discovery.REFLECTION])
    handler = partial(service_handler, access=access, metrics=service.metrics)
    handlers = [
        handler(language_model.DESCRIPTOR, language_model.LanguageModel(service)),
        handler(triton.DESCRIPTOR, triton.Triton(service), open_methods=triton.OPEN_METHODS),
        handler(discovery.HEALTH, discovery.Health(service, models), open_methods=("Check", "Watch")),
        handler(discovery.REFLECTION, reflection),
        handler(discovery.REFLECTION, reflection, name=discovery.REFLECTION_V1),
    ]
    return grpc.aio.server(handlers=handlers, options=_OPTIONS)
