"""Asks a server for its routes: by /openapi.json, gRPC's reflection and Triton's metadata."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import chain, combinations, islice
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from mtnlg_serve.api.triton.inference_pb2 import ModelMetadataRequest, ModelMetadataResponse
from soaking.mix import Json
from soaking.neighbour import schemas
from soaking.neighbour.clients import SUCCESS, Manner, send_grpc, send_http
from soaking.neighbour.encoding import to_json, to_protobuf
from soaking.neighbour.limits import FULL_BODY
from soaking.neighbour.schemas import REPLY_LIMIT, SHORT_REPLY, Repeat, alternatives, sample
from soaking.server import CHANNEL_OPTIONS, NAME, TIMEOUT, Server

_MOST_TRIES = 64
_LONGEST_URL = 250_000
_TENSOR_TYPES = {  # The type in JSON, and the field of InferTensorContents.
    "BYTES": ("string", "bytes"),
    "BOOL": ("boolean", "bool"),
    "INT32": ("integer", "int"),
    "INT64": ("integer", "int64"),
    "UINT32": ("integer", "uint"),
    "UINT64": ("integer", "uint64"),
    "FP32": ("number", "fp32"),
    "FP64": ("number", "fp64"),
}


@dataclass
class Route:
    name: str
    schema: Json
    send: Callable[[Json, Manner, str], str]  # Takes a request and its id, and gives the status.
    streams: bool = False  # Whether its reply can be a stream.
    plain: Json | None = None  # A small request that succeeds. None if this model does not serve the route.


def discover(server: Server) -> list[Route]:
    routes = list(_http_routes(server))
    bounds = schemas.bounds_by_name([route.schema for route in routes])
    with grpc.insecure_channel(server.grpc_address, CHANNEL_OPTIONS) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        for service in map(pool.FindServiceByName, database.get_services()):
            routes += [_grpc_route(server, method, bounds) for method in service.methods]
        metadata = channel.unary_unary("/inference.GRPCInferenceService/ModelMetadata")
        tensors = ModelMetadataResponse.FromString(metadata(ModelMetadataRequest(name=NAME).SerializeToString())).inputs
    inferring = [route for route in routes if route.name.endswith(("/infer", "Infer"))]
    for route in routes:
        if route not in inferring:
            route.plain = _find_plain(route)
    return routes + list(_tensor_routes(inferring, tensors, bounds))


def _http_routes(server: Server) -> Iterator[Route]:
    def get(path: str, request: Json, manner: Manner, request_id: str) -> str:
        target = re.sub(r"{(\w+)}", lambda found: quote(str(request.get(found[1], NAME))[:_LONGEST_URL]), path)
        query = "?" + quote(request["query"][:_LONGEST_URL]) if "query" in request else ""
        return send_http(server.http_address, "GET", target + query, b"", manner, request_id)

    def post(path: str, request: Json, manner: Manner, request_id: str) -> str:
        return send_http(server.http_address, "POST", path, to_json(request), manner, request_id)

    with closing(HTTPConnection(server.http_address, timeout=TIMEOUT)) as connection:
        connection.request("GET", "/openapi.json")
        document = json.load(connection.getresponse())
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            known = {each["name"]: sample(each["schema"]) for each in operation.get("parameters", ())}
            name = f"{method.upper()} {path}"
            if body := operation.get("requestBody"):
                schema = schemas.inlined(body["content"]["application/json"]["schema"], document)
                streams = "text/event-stream" in operation["responses"]["200"]["content"]
                yield Route(name, schema, partial(post, path.format(**known)), streams)
            else:
                parts = {each: {"type": "string"} for each in (*known, "query")}
                yield Route(name, {"type": "object", "properties": parts}, partial(get, path), plain=known)


def _grpc_route(server: Server, method: MethodDescriptor, bounds: dict[tuple[str, str], Json]) -> Route:
    path = f"/{method.containing_service.full_name}/{method.name}"

    def send(request: Json, manner: Manner, request_id: str) -> str:
        if not method.server_streaming:  # A message may come before the status that refuses the call.
            manner = manner._replace(to_the_end=True)
        return send_grpc(server.grpc_address, path, to_protobuf(method.input_type, request), manner, request_id)

    return Route(f"gRPC {path}", schemas.message_schema(method.input_type, bounds), send, method.server_streaming)


def _tensor_routes(inferring: list[Route], tensors: Any, bounds: dict[tuple[str, str], Json]) -> Iterator[Route]:
    """Triton's real fields are its tensors. Each route that takes them gets a twin, which has them as its fields."""
    datatypes, properties = {each.name: each.datatype for each in tensors}, {}
    for each in tensors:
        kind = _TENSOR_TYPES[each.datatype][0]
        one = {"type": kind, **bounds.get((each.name, kind), {})}
        properties[each.name] = {"type": "array", "items": one} if each.shape[-1] == -1 else one

    def packed(route: Route, request: Json) -> Json:
        over_grpc, inputs = route.name.startswith("gRPC"), []
        for name, value in request.items():
            data = value if isinstance(value, Repeat) else Repeat(value, 1)
            count = FULL_BODY // (len(to_json(data.item)) + 2) if data.count is None else data.count
            data, tensor = Repeat(data.item, count), {"name": name, "datatype": datatypes[name], "shape": [count]}
            contents = {f"{_TENSOR_TYPES[datatypes[name]][1]}_contents": data}
            inputs.append(tensor | ({"contents": contents} if over_grpc else {"data": data}))
        return {"inputs": inputs} | ({"model_name": NAME} if over_grpc else {})

    def send(route: Route, request: Json, manner: Manner, request_id: str) -> str:
        return route.send(packed(route, request), manner, request_id)

    schema = {"type": "object", "properties": properties}
    twins = [Route(f"{route.name} tensors", schema, partial(send, route), route.streams) for route in inferring]
    # An error within a stream has no status, so the search needs a route that does not stream.
    plain = _find_plain(next(twin for twin in twins if not twin.streams))
    for route, twin in zip(inferring, twins, strict=True):
        if plain is not None:
            route.plain, twin.plain = packed(route, plain), plain
        yield twin


def _find_plain(route: Route) -> Json | None:
    """A schema does not say all that a request needs, so up to three more fields are tried until one succeeds."""
    properties = route.schema.get("properties", {})
    required = route.plain or sample(route.schema)
    options = {name: NAME if name == "name" else sample(each, name) for name, each in properties.items()}
    extras = [name for name, x in options.items() if name not in (*required, "model") and isinstance(x, str | Repeat)]
    for limit in (short, {}) if (short := _short_reply(properties)) else ({},):  # An encoder refuses it.
        for names in islice(chain.from_iterable(combinations(extras, count) for count in range(4)), _MOST_TRIES):
            request = required | limit | {name: options[name] for name in names}
            if route.send(request, Manner(TIMEOUT, to_the_end=False), "plain") in SUCCESS:
                return request
    return None


def _short_reply(properties: Json) -> Json:
    """Without it, every chat would fill the context."""
    if name := next(filter(REPLY_LIMIT.fullmatch, properties), None):
        return {name: SHORT_REPLY}
    inner = alternatives(properties["sampling"])[0]["properties"] if "sampling" in properties else None
    return {"sampling": _short_reply(inner)} if inner else {}
