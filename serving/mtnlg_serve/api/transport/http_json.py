"""Replies and server-sent events as JSON, made in pieces so that a large one does not hold the GIL."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from mtnlg_serve.frontend.cancellation import check_cancelled

_MAX_PIECES = 256  # Of one list.
_IDS_IN_A_PIECE = 1 << 16


def serialize(content: BaseModel, **options: Any) -> bytes:
    # ASCII only: some clients would end an event at a raw U+2028 in the model's output.
    return content.__pydantic_serializer__.to_json(content, exclude_unset=True, ensure_ascii=True, **options)


def serialize_in_pieces(content: BaseModel) -> list[bytes]:
    """The same JSON as `serialize` gives, but with the longest list last."""
    lists = {name: value for name, value in content if type(value) is list and name in content.model_fields_set}
    name = max(lists, key=lambda each: len(lists[each]), default=None)
    if name is None or not (len(lists[name]) > 1 or _are_ids(lists[name])):
        return [serialize(content)]
    others = serialize(content, exclude={name})[:-1]
    return [others + b"," * (others != b"{"), *_list_pieces(content, name, lists[name]), b"]}"]


def _list_pieces(content: BaseModel, name: str, items: list[Any]) -> Iterator[bytes]:
    if _are_ids(items):  # One text can have millions.
        yield b'"%b":[' % name.encode()
        for index, ids in enumerate(items):
            yield b",[" if index else b"["
            for start in range(0, len(ids), _IDS_IN_A_PIECE):
                check_cancelled()
                yield b"," * bool(start) + to_json(ids[start : start + _IDS_IN_A_PIECE])[1:-1]
            yield b"]"
        return
    step = -(-len(items) // _MAX_PIECES)
    for start in range(0, len(items), step):
        check_cancelled()
        piece = serialize(content.model_copy(update={name: items[start : start + step]}), include={name})
        yield b"," + piece[piece.index(b"[") + 1 : -2] if start else piece[1:-2]


def _are_ids(items: list[Any]) -> bool:
    """Whether they are lists of token ids, and one of them is long."""
    return any(type(each) is list and len(each) > _IDS_IN_A_PIECE and type(each[0]) is int for each in items)


def event(content: BaseModel) -> bytes:
    return b"data: %b\n\n" % serialize(content)


def named_event(content: BaseModel) -> bytes:
    return b"event: %b\n%b" % (getattr(content, "type", "error").encode(), event(content))
