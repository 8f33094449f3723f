"""Encodes a request as JSON or protobuf. Millions of items must cost the neighbour far less than the server."""

from __future__ import annotations

import json
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from soaking.mix import Json
from soaking.neighbour.limits import FULL_BODY
from soaking.neighbour.schemas import SERIAL, Repeat, is_scalar_map

_MOST_NUMBERED = 100_000
_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
    FieldDescriptor.CPPTYPE_ENUM: (-(2**31), 2**31 - 1),
    FieldDescriptor.CPPTYPE_UINT32: (0, 2**32 - 1),
    FieldDescriptor.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
    FieldDescriptor.CPPTYPE_UINT64: (0, 2**64 - 1),
}


def to_json(value: Any) -> bytes:
    if isinstance(value, Repeat):
        return b"[%b]" % _repeated(to_json(value.item) + b",", value.count)[:-1]
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(to_json, value))
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    except TypeError:  # An object with a `Repeat` in it.
        return b"{%b}" % b",".join(b"%b:%b" % (to_json(key), to_json(each)) for key, each in value.items())


def to_protobuf(message: Descriptor, value: Json) -> bytes:
    """Encoded fields may be joined, and those of a repeated field then add up."""
    parts = []
    for name, each in value.items():
        field = message.fields_by_name[name]
        if isinstance(each, Repeat):
            parts.append(_repeated(_encoded_field(field, each.item), each.count))
        else:
            parts += [_encoded_field(field, item) for item in (each if isinstance(each, list) else [each])]
    return b"".join(parts)


def _encoded_field(field: FieldDescriptor, value: Any) -> bytes:
    if is_scalar_map(field):
        key_field = field.message_type.fields_by_name["key"]
        value = {int(key): each for key, each in value.items()} if key_field.cpp_type in _RANGES else value
    elif field.message_type:
        inner = to_protobuf(field.message_type, value)
        return _varint(field.number << 3 | 2) + _varint(len(inner)) + inner
    else:
        if field.cpp_type in _RANGES:
            low, high = _RANGES[field.cpp_type]
            value = min(max(int(value), low), high)
        value = value.encode() if field.type == FieldDescriptor.TYPE_BYTES else value
        value = [value] if field.is_repeated else value
    return GetMessageClass(field.containing_type)(**{field.name: value}).SerializeToString()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _repeated(item: bytes, count: int | None) -> bytes:
    # A list within a list could reach gigabytes, and a body just over the limit is refused as well as that.
    count = FULL_BODY // len(item) if count is None else min(count, FULL_BODY * 9 // 8 // len(item) + 1)
    if count > _MOST_NUMBERED or SERIAL.encode() not in item:
        return item * count
    return b"".join(item.replace(SERIAL.encode(), b"%06d" % number) for number in range(count))
