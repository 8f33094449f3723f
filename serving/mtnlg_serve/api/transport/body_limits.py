"""Limits on a request's size and counts, checked on its raw bytes before anything is built from them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from mtnlg_serve.api.transport.budget import current_call
from mtnlg_serve.api.transport.offload import INLINE_BYTES, in_thread, offload
from mtnlg_serve.errors import BadRequest, TooLarge
from mtnlg_serve.frontend.cancellation import check_cancelled

if TYPE_CHECKING:
    from google.protobuf.descriptor import Descriptor, FieldDescriptor

MAX_BODY_BYTES = 16 << 20
MAX_PLAIN_BYTES = 16 << 10  # A message to a gRPC method that takes no prompt.
BODY_SECONDS = 60
MAX_NESTING = 64
MAX_VALUES = 2_200_000  # 2,048 texts of 1,024 token ids.
MAX_STRINGS = 300_000  # With keys, nulls and booleans. The largest vocabulary fits, as a logit_bias.
MAX_CONTAINERS = 100_000
MAX_TEXT = 5_000_000  # Bytes of one prompt: over a million tokens. Each copy may take four times as much.
MAX_BRACKETS = 1_000_000  # Texts included, as some of them are parsed as JSON in turn.

PER_BYTE = 8  # A text is copied as it is decoded, put in a template and tokenized.
_PIECE = 1 << 16  # One call into C holds the GIL, so each gets only this much.
_CONTINUED = bytes(range(0x80, 0x100))  # The bytes of a varint before its last.
_Parsed = TypeVar("_Parsed")


@dataclass
class Counts:
    values: int = 0
    strings: int = 0
    containers: int = 0
    brackets: int = 0
    text_bytes: int = 0  # An escape such as \u00e9 counts as one.
    longest_text: int = 0

    def check(self) -> None:
        check_cancelled()
        for count, limit, what in (
            (self.containers, MAX_CONTAINERS, "lists and objects"),
            (self.strings, MAX_STRINGS, "strings, nulls and booleans"),
            (self.values, MAX_VALUES, "values"),
            (self.brackets, MAX_BRACKETS, "opening brackets"),
            (self.longest_text, MAX_TEXT, "bytes in one text"),
        ):
            if count > limit:
                raise TooLarge(f"The request has more than {limit:,} {what}. Split it into several.")

    @property
    def memory(self) -> int:
        """About what the request takes once it is parsed, validated and tokenized."""
        items = 56 * self.values + 64 * self.strings + 600 * self.containers + 80 * self.brackets
        return items + PER_BYTE * self.text_bytes


async def parse(
    data: bytes | bytearray, count: Callable[[Any], Counts], read: Callable[[Any], _Parsed], is_bulk: bool = False
) -> _Parsed:
    """Reads `data` once its counts are within the limits, and the current call has the memory for it.

    Unless `is_bulk`, its texts may be joined into one prompt, and so share the limit of one.
    """
    call, size = current_call(), PER_BYTE * len(data)
    if is_counted(data):
        counts = await in_thread(lambda: count(data), size)
        if counts.text_bytes > MAX_TEXT and not is_bulk:
            raise TooLarge(f"The request has more than {MAX_TEXT:,} bytes of text in all. Shorten it.")
        size = counts.memory
    await call.reach(call.size + size)
    call.latest_input = size
    return await offload(lambda: read(data), size)


def is_counted(data: bytes | bytearray) -> bool:
    return PER_BYTE * len(data) > INLINE_BYTES


def unknown_field(message: str) -> BadRequest:
    return BadRequest(f"The {message} has a field that this server does not know. Use stubs of its version.")


def count_json(data: bytes | bytearray) -> Counts:
    """It need not be valid: the counts bound what a parser builds before it finds the error."""
    counts, quotes, escape, open_text = Counts(), 0, b"", 0
    for start in range(0, len(data), _PIECE):
        piece = (escape + data[start : start + _PIECE]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        if quotes % 2:  # Only a text that spans pieces can be too long.
            open_text += _text_bytes(parts[0])
            counts.longest_text = max(counts.longest_text, open_text)
        if len(parts) > 1:
            open_text = _text_bytes(parts[-1])
        opened, quotes = (quotes + 1) // 2, quotes + len(parts) - 1
        containers = outside.count(b"[") + outside.count(b"{")
        counts.containers += containers
        counts.values += outside.count(b",") + containers
        counts.strings += (quotes + 1) // 2 - opened
        counts.strings += outside.count(b"u") + outside.count(b"a")  # In null, true and false.
        counts.brackets += piece.count(b"[") + piece.count(b"{")
        counts.text_bytes += max(_text_bytes(piece) - len(outside), 0)
        counts.check()
    return counts


def _text_bytes(escaped: bytes) -> int:
    return max(len(escaped) - 5 * escaped.count(b"\\u"), 0)


def count_protobuf(descriptor: Descriptor, data: bytes) -> Counts:
    """Walks the wire format. Raises `BadRequest` if it is not that of a `descriptor`."""
    counts = Counts()
    try:
        _count_fields(descriptor, data, 0, len(data), counts)
    except (IndexError, ValueError, RecursionError):
        raise BadRequest(f"The message is not a valid {descriptor.name}.") from None
    counts.check()
    return counts


def _count_fields(descriptor: Descriptor, data: bytes, position: int, end: int, counts: Counts) -> None:
    while position < end:
        tag, position = _varint(data, position)
        counts.values += 1
        if counts.values % 1024 == 0:
            counts.check()
        field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
        if field is None or not (wire_type == _wire_type(field) or (wire_type == 2 and field.is_repeated)):
            raise unknown_field(descriptor.name)
        if wire_type in (1, 5):
            position += 8 if wire_type == 1 else 4
            continue
        length, position = _varint(data, position)
        if wire_type == 0:
            continue
        start, position = position, position + length
        if position > end:
            raise ValueError("a field is cut short")
        if inner := field.message_type:
            if inner.GetOptions().map_entry:
                counts.strings += 1
            else:
                counts.containers += 1
            _count_fields(inner, data, start, position, counts)
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            counts.strings += 1
            counts.text_bytes += length
            if field.type == field.TYPE_STRING:  # Bytes may be a tensor of ids.
                counts.longest_text = max(counts.longest_text, length)
            for piece in _pieces(data, start, position):
                counts.brackets += piece.count(b"[") + piece.count(b"{")
        elif field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
            counts.values += length // 4
        else:
            for piece in _pieces(data, start, position):
                counts.values += len(piece.translate(None, _CONTINUED))
                counts.check()


@cache
def _wire_type(field: FieldDescriptor) -> int:
    if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING, field.TYPE_BYTES):
        return 2
    if field.type in (field.TYPE_DOUBLE, field.TYPE_FIXED64, field.TYPE_SFIXED64):
        return 1
    return 5 if field.type in (field.TYPE_FLOAT, field.TYPE_FIXED32, field.TYPE_SFIXED32) else 0


def _pieces(data: bytes, start: int, end: int) -> Iterator[bytes]:
    for position in range(start, end, _PIECE):
        yield data[position : min(position + _PIECE, end)]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a varint is too long")


def read_object(data: bytes | bytearray | str, field: str | None = None) -> dict[str, Any]:
    """Parses a JSON object: the request's body, or the value of `field`."""
    subject = f"{field}: it" if field else "The body"
    too_deep = f"{subject} is nested more than {MAX_NESTING} levels deep. Flatten it."
    if isinstance(data, str) and len(data) > _PIECE:
        count_json(data.encode(errors="replace"))
    try:
        text = data if isinstance(data, str) else data.decode("utf-8-sig")
        content = _INTERRUPTIBLE.decode(text) if len(text) > _PIECE else json.loads(text)
    except RecursionError:
        raise BadRequest(too_deep, field) from None
    except ValueError as error:
        raise BadRequest(f"{subject} is not valid JSON ({error}).", field) from None
    if not isinstance(content, dict):
        raise BadRequest(f"{subject} must be a JSON object.", field)
    if (len(text) > _PIECE or text.count("[") + text.count("{") > MAX_NESTING) and _is_too_deep(content):
        raise BadRequest(too_deep, field)
    return content


# The parser holds the GIL from start to end, except while it calls Python code such as these.
_INTERRUPTIBLE = json.JSONDecoder(
    object_hook=lambda fields: fields, parse_int=lambda text: int(text), parse_float=lambda text: float(text)
)


def _is_too_deep(content: Any) -> bool:
    level = [content]
    for _ in range(MAX_NESTING):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for each in children for child in each if type(child) in (dict, list)]
    return bool(level)
