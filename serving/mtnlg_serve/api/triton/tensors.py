"""Triton's tensors, to and from plain values."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from mtnlg_serve.api.triton import inference_pb2 as messages
from mtnlg_serve.api.triton.inference import MAX_FIELDS, MAX_ID_LENGTH, Tensor
from mtnlg_serve.api.triton.metadata import LISTS, OUTPUTS
from mtnlg_serve.errors import BadRequest, bad_field

_TYPES = {  # The format in `struct`, and the field of InferTensorContents.
    "BOOL": ("?", "bool"),
    "INT8": ("b", "int"),
    "INT16": ("h", "int"),
    "INT32": ("i", "int"),
    "INT64": ("q", "int64"),
    "UINT8": ("B", "uint"),
    "UINT16": ("H", "uint"),
    "UINT32": ("I", "uint"),
    "UINT64": ("Q", "uint64"),
    "FP16": ("e", "fp32"),
    "FP32": ("f", "fp32"),
    "FP64": ("d", "fp64"),
    "BYTES": ("", "bytes"),
}
_MAX_STRINGS = 1024
_MAX_NUMBERS = 1 << 20  # Beyond any model's context. As raw bytes, the limits on a body do not count them.


def check_counts(request: messages.ModelInferRequest) -> None:
    for name in ("inputs", "outputs", "parameters"):
        if len(getattr(request, name)) > MAX_FIELDS:
            raise bad_field(name, f"a request has at most {MAX_FIELDS}. Give each once.")
    if len(request.id) > MAX_ID_LENGTH:
        raise bad_field("id", f"it has more than {MAX_ID_LENGTH} characters. Shorten it.")


def is_stop(request: messages.ModelInferRequest) -> bool:
    """The other inputs of a request to stop are placeholders, and are not read."""
    return any(
        tensor.name == "stop" and tensor.datatype == "BOOL" and _value(request, index)
        for index, tensor in enumerate(request.inputs)
    )


def read_fields(request: messages.ModelInferRequest) -> list[tuple[str, Any]]:
    """The input tensors and the parameters, which are interchangeable here."""
    if any(each.parameters for each in request.inputs) or any(each.parameters for each in request.outputs):
        raise BadRequest("parameters: tensors take none, as there is no shared memory. Send the data in the request.")
    fields = [
        (tensor.name, _value(request, index))
        for index, tensor in enumerate(request.inputs)
        if (tensor.name, tensor.datatype) != ("stop", "BOOL")
    ]
    return fields + [(name, given) for name, each in request.parameters.items() for _, given in each.ListFields()]


def write(response: messages.ModelInferResponse, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        response.outputs.add(name=tensor.name, datatype=OUTPUTS[tensor.name][0], shape=tensor.shape)
        response.raw_output_contents.append(raw(tensor))


def raw(tensor: Tensor) -> bytes:
    if code := _TYPES[OUTPUTS[tensor.name][0]][0]:
        return struct.pack(f"<{len(tensor.values)}{code}", *tensor.values)
    return b"".join([len(data).to_bytes(4, "little") + data for data in map(str.encode, tensor.values)])


def value(name: str, datatype: str, shape: Sequence[int], data: bytes | Sequence[Any]) -> Any:
    """An input's value, from its raw bytes or its elements."""
    name, shape = name[:100], list(shape[:3])
    if datatype not in _TYPES:
        raise bad_field(name, f"its datatype must be one of {', '.join(_TYPES)}.")
    count, code = shape[-1] if shape else 1, _TYPES[datatype][0]
    if shape[:-1] not in ([], [1]) or (count != 1 and name not in LISTS):
        size = "N" if name in LISTS else "1"
        raise bad_field(name, f"its shape must be [{size}] or [1,{size}]. Send a request for each prompt.")
    if count > (most := _MAX_NUMBERS if code and name == "input_ids" else _MAX_STRINGS):
        raise bad_field(name, f"it has {count:,} elements, and a server takes {most:,}. Shorten it.")
    try:
        if isinstance(data, bytes):
            data = struct.unpack(f"<{count}{code}", data) if code else list(_strings(data))
        if len(data) != count:
            raise struct.error
        values = list(data) if code else [each.decode() if isinstance(each, bytes) else each for each in data]
    except struct.error:
        raise bad_field(name, "its data does not match its shape and datatype.") from None
    except UnicodeDecodeError:
        raise bad_field(name, "it is not UTF-8.") from None
    if name in LISTS:
        return values
    # So that 0.9 means what it does in JSON, and not 0.899999976.
    return float(f"{values[0]:.7g}") if code == "f" and isinstance(values[0], float) else values[0]


def _value(request: messages.ModelInferRequest, index: int) -> Any:
    tensor, raws = request.inputs[index], request.raw_input_contents
    if raws and len(raws) != len(request.inputs):
        raise BadRequest("raw_input_contents: it needs an entry for each input.")
    field = _TYPES.get(tensor.datatype, _TYPES["BYTES"])[1]
    data = raws[index] if raws else getattr(tensor.contents, f"{field}_contents")
    return value(tensor.name, tensor.datatype, tensor.shape, data)


def _strings(data: bytes) -> Iterator[bytes]:
    end = 0
    for _ in range(_MAX_STRINGS):
        if end == len(data):
            return
        start = end + 4
        if (end := start + struct.unpack_from("<I", data, end)[0]) > len(data):
            break
        yield data[start:end]
    raise struct.error
