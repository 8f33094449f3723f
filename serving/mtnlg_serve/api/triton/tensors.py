"""The tensors of Triton's gRPC messages, to and from plain values."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from mtnlg_serve.api.triton import inference_pb2 as messages
from mtnlg_serve.api.triton.inference import OUTPUTS, Tensor
from mtnlg_serve.errors import BadRequest, bad_field

# What the model's metadata lists. Any integer type is accepted for an integer, and any number for a float.
INPUTS = {
    "BYTES": ["text_input", "sampling_parameters", "stop_words", "bad_words"],
    "BOOL": [
        *("stream", "streaming", "stop", "exclude_input_in_output", "ignore_eos", "return_finish_reason"),
        *("return_cumulative_logprob", "return_logprobs", "return_num_input_tokens", "return_num_output_tokens"),
    ],
    "INT32": [
        *("input_ids", "input_lengths", "max_tokens", "request_output_len", "top_k", "runtime_top_k"),
        *("num_return_sequences", "end_id", "pad_id", "beam_width"),
    ],
    "UINT64": ["seed", "random_seed"],
    "FP32": [
        *("temperature", "top_p", "runtime_top_p", "min_p"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    ],
}
LISTS = ("input_ids", "stop_words", "bad_words", "stop_token_ids")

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
    return fields + [(name, value) for name, each in request.parameters.items() for _, value in each.ListFields()]


def write(response: messages.ModelInferResponse, tensors: list[Tensor]) -> None:
    for name, shape, values in tensors:
        datatype = OUTPUTS[name][0]
        response.outputs.add(name=name, datatype=datatype, shape=shape)
        if datatype == "BYTES":
            raw = b"".join([len(data).to_bytes(4, "little") + data for data in map(str.encode, values)])
        else:
            raw = struct.pack(f"<{len(values)}{_TYPES[datatype][0]}", *values)
        response.raw_output_contents.append(raw)


def _value(request: messages.ModelInferRequest, index: int) -> Any:
    tensor, raws = request.inputs[index], request.raw_input_contents
    name, shape = tensor.name[:100], list(tensor.shape[:3])
    if tensor.datatype not in _TYPES:
        raise bad_field(name, f"its datatype must be one of {', '.join(_TYPES)}.")
    if raws and len(raws) != len(request.inputs):
        raise BadRequest("raw_input_contents: it needs an entry for each input.")
    count = shape[-1] if shape else 1
    if shape[:-1] not in ([], [1]) or (count != 1 and name not in LISTS):
        size = "N" if name in LISTS else "1"
        raise bad_field(name, f"its shape must be [{size}] or [1,{size}]. Send a request for each prompt.")
    code, field = _TYPES[tensor.datatype]
    try:
        if not raws:
            values = list(getattr(tensor.contents, f"{field}_contents"))
        else:
            values = list(struct.unpack(f"<{count}{code}", raws[index]) if code else _strings(raws[index]))
        if len(values) != count:
            raise struct.error
        values = values if code else [value.decode() for value in values]
    except struct.error:
        raise bad_field(name, "its data does not match its shape and datatype.") from None
    except UnicodeDecodeError:
        raise bad_field(name, "it is not UTF-8.") from None
    if code == "f":  # So that 0.9 means what it does in JSON, and not 0.899999976.
        values[:1] = [float(f"{value:.7g}") for value in values[:1]]
    return values if name in LISTS else values[0]


def _strings(raw: bytes) -> Iterator[bytes]:
    end = 0
    for _ in range(_MAX_STRINGS):
        if end == len(raw):
            return
        start = end + 4
        if (end := start + struct.unpack_from("<I", raw, end)[0]) > len(raw):
            break
        yield raw[start:end]
    raise struct.error
