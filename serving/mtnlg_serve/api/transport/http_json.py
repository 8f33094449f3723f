"""Replies and server-sent events as JSON, made in pieces so that a large one does not hold the GIL."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from mtnlg_serve.frontend.cancellation import check_cancelled

_MAX_PIECES = 256  # Of one list.


def serialize(content: BaseModel, **options: Any) -> bytes:
    # ASCII only: some clients would end an event at a raw U+2028 in the model's output.
    return content.__pydantic_serializer__.to_json(content, exclude_unset=True, ensure_ascii=True, **options)


def serialize_in_pieces(content: BaseModel) -> list[bytes]:
    """The same JSON as `serialize` gives, but with the longest list last."""
    lists = {name: value for name, value in content if type(value) is list and name in content.model_fields_set}
    name = max(lists, key=lambda each: len(lists[each]), default=None)
    if name is None or len(lists[name]) < 2:
        return [serialize(content)]
    others = serialize(content, exclude={name})[:-1]
    return [others + b"," * (others != b"{"), *_list_pieces(content, name, lists[name]), b"]}"]


def _list_pieces(content: BaseModel, name: str, items: list[Any]) -> Iterator[bytes]:
    step = -(-len(items) // _MAX_PIECES)
    for start in range(0, len(items), step):
        check_cancelled()
        piece = serialize(content.model_copy(update={name: items[start : start + step]}), include={name})
        yield b"," + piece[piece.index(b"[") + 1 : -2] if start else piece[1:-2]


def event(content: BaseModel) -> bytes:
    return b"data: %b\n\n" % serialize(content)


def named_event(content: BaseModel) -> bytes:
    return b"event: %b\n%b" % (getattr(content, "type", "error").encode(), event(content))
