"""Limits on a request body's size and nesting, and a JSON parser that enforces the nesting limit."""

from __future__ import annotations

import json
from typing import Any

from mtnlg_serve.errors import BadRequest

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64


def read_object(data: bytes | bytearray | str, field: str | None = None) -> dict[str, Any]:
    """Parses a JSON object: the request's body, or the value of `field`."""
    subject = f"{field}: it" if field else "The body"
    too_deep = BadRequest(f"{subject} is nested more than {MAX_NESTING} levels deep. Flatten it.", field)
    try:
        text = data if isinstance(data, str) else data.decode("utf-8-sig")
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadRequest(f"{subject} is not valid JSON ({error}).", field) from None
    if not isinstance(content, dict):
        raise BadRequest(f"{subject} must be a JSON object.", field)
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(content):
        raise too_deep
    return content


def _is_too_deep(content: Any) -> bool:
    level = [content]
    for _ in range(MAX_NESTING):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for each in children for child in each if type(child) in (dict, list)]
    return bool(level)
