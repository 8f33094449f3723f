"""The bodies of Triton's HTTP `infer`: JSON, and after it the bytes of any tensors that are binary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, WithJsonSchema
from starlette.responses import Response

from mtnlg_serve.api.triton import tensors
from mtnlg_serve.api.triton.inference import MAX_FIELDS, MAX_ID_LENGTH, Tensor
from mtnlg_serve.api.triton.metadata import OUTPUTS, VERSION, TensorMetadata
from mtnlg_serve.errors import BadRequest, bad_field
from mtnlg_serve.frontend.openai.schemas import Json, ReplyModel, RequestModel

_JSON_LENGTH = "inference-header-content-length"
_PROMPT: Json = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["Once upon a time"]}


class InputParameters(RequestModel):
    binary_data_size: int | None = Field(None, ge=0)


class InferInput(RequestModel):
    name: str
    datatype: str
    shape: list[int] = Field(max_length=8, fail_fast=True)
    parameters: InputParameters | None = None
    data: Annotated[list[Any], WithJsonSchema({"type": "array"})] | None = None


class OutputParameters(RequestModel):
    binary_data: bool | None = None


class RequestedOutput(RequestModel):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(RequestModel, json_schema_extra={"examples": [{"inputs": [_PROMPT]}]}):
    """With the header Inference-Header-Content-Length, binary tensors follow this JSON."""

    id: str | None = Field(None, max_length=MAX_ID_LENGTH)
    parameters: Json | None = Field(None, max_length=MAX_FIELDS)
    inputs: list[InferInput] = Field(max_length=MAX_FIELDS, fail_fast=True)
    outputs: list[RequestedOutput] | None = Field(None, max_length=MAX_FIELDS, fail_fast=True)


class InferOutput(TensorMetadata):
    data: list[Any] | None = None
    parameters: dict[str, int] | None = None


class InferReply(ReplyModel):
    id: str = ""
    model_name: str
    model_version: str
    outputs: list[InferOutput]


def json_length(headers: Mapping[str, str], size: int) -> int:
    given = headers.get(_JSON_LENGTH, "0")
    if not (given.isascii() and given.isdigit() and len(given) < 20 and int(given) <= size):
        raise BadRequest(f"The header {_JSON_LENGTH} must be a number of bytes, up to the body's {size}.")
    return int(given) or size


def read_fields(request: InferRequest, binary: bytes | bytearray) -> list[tuple[str, Any]]:
    """The input tensors and the parameters, which are interchangeable here."""
    parameters = dict(request.parameters or {})
    if not isinstance(parameters.pop("binary_data_output", None), bool | None):
        raise bad_field("binary_data_output", "expected true or false.")
    fields, start = list(parameters.items()), 0
    for each in request.inputs:
        size = each.parameters.binary_data_size if each.parameters else None
        if (size is None) == (each.data is None):
            raise bad_field(each.name[:100], "give either its data or the parameter binary_data_size.")
        data: bytes | list[Any]
        if size is None:
            data = each.data or []
            data = data[0] if len(data) == 1 and isinstance(data[0], list) else data  # It may be nested as [1,N].
        else:
            data, start = bytes(binary[start : start + size]), start + size
        value = tensors.value(each.name, each.datatype, each.shape, data)
        if (each.name, each.datatype) != ("stop", "BOOL"):
            fields.append((each.name, value))
        elif value:
            raise BadRequest("stop: it cancels a request of a gRPC stream. Here, close the connection.")
    if start != len(binary):
        raise BadRequest(f"The inputs' binary_data_size sum to {start} bytes, and {len(binary)} follow the JSON.")
    return fields


def response(request: InferRequest, model: str, outputs: list[Tensor]) -> Response:
    by_default = (request.parameters or {}).get("binary_data_output")
    asked = {each.name: each.parameters.binary_data for each in request.outputs or () if each.parameters}
    described, raws = [], []
    for tensor in outputs:
        output = InferOutput(name=tensor.name, datatype=OUTPUTS[tensor.name][0], shape=tensor.shape)
        if by_default if asked.get(tensor.name) is None else asked[tensor.name]:
            raws.append(tensors.raw(tensor))
            output.parameters = {"binary_data_size": len(raws[-1])}
        else:
            output.data = tensor.values
        described.append(output)
    reply = InferReply(model_name=model, model_version=VERSION, outputs=described)
    if request.id is not None:
        reply.id = request.id
    text = reply.model_dump_json(exclude_unset=True).encode()
    if not raws:
        return Response(text, media_type="application/json")
    return Response(b"".join([text, *raws]), 200, {_JSON_LENGTH: str(len(text))}, "application/octet-stream")
