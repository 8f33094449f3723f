"""Converts OpenAI's and ShareGPT's messages and tools to the form that the server passes to a chat template."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from mtnlg.errors import suggestion
from mtnlg.text.template_traits import REASONING_KEYS
from mtnlg.text.tool_calls import AFTER_RESULT, BEFORE_RESULT
from mtnlg_data.records.fields import BadRecord, Fields, Lookup, checked_text, decoded, is_empty

MESSAGES_KEYS = ("messages", "conversations", "conversation")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")  # In the server's order.


class ExampleKeys(NamedTuple):
    messages: str | None = None
    prompt: str | None = None
    reply: str | None = None


class Conversation(NamedTuple):
    messages: list[Fields]
    replies: list[int]  # Indices of the messages to train on.
    tools: list[Fields]


def read_message(item: Any, where: str, unread: list[str]) -> tuple[Fields, bool]:
    """The message, and whether it is a reply to learn. The keys that it does not read are added to `unread`."""
    given = Lookup(item if isinstance(item := decoded(item), dict) else {})
    if not isinstance(named := given.first("role", "from"), str):
        raise BadRecord(f'{where} should be like {{"role": "user", "content": "Hello"}}.')
    if (role := _ROLES.get(named.strip().lower().replace("-", "_"))) is None:
        roles = ("system", "user", "assistant", "tool")
        raise BadRecord(f"{where} has the unknown role {named[:40]!r}. {suggestion(named, roles)}")
    content = given.take(next((key for key in ("content", "value", "text") if given.peek(key) is not None), "content"))
    calls: Any = None
    reasoning = None
    if role == "call":
        role, content, calls = "assistant", "", content
    elif role == "assistant":
        calls, reasoning = given.first("tool_calls", "function_call"), given.first(*REASONING_KEYS)
        content = given.first("refusal") if content is None and not calls else content
    if role == "tool":
        content = _result(content, where)
    message: Fields = {"role": role, "content": _text("" if content is None and calls else content, f"{where}.content")}
    for key in ("name", "tool_call_id"):
        if (value := given.first(key)) is not None:
            message[key] = checked_text(str(value), f"{where}.{key}")
    if reasoning is not None:
        message["reasoning_content"] = checked_text(reasoning, f"the reasoning of {where}")
    if calls := _listed(calls):
        message["tool_calls"] = [_call(call, where) for call in calls]
    if (weight := given.first("weight", "loss", "train")) not in (None, 0, 1):
        raise BadRecord(f"{where}.weight should be 1, or 0 for a reply that is not to be learned.")
    unread += (f"{where.partition('.')[0]}[].{key}" for key in given.unread())
    return message, role == "assistant" and weight != 0


def read_tools(value: Any) -> list[Fields]:
    tools = []
    for tool in _listed(value):
        function = _function(tool, 'each tool should be like {"type": "function", "function": {"name": "add"}}.')
        ordered = dict.fromkeys(_FUNCTION_KEYS) | function | {"parameters": decoded(function.get("parameters"))}
        tools.append({"type": "function", "function": {key: x for key, x in ordered.items() if x is not None}})
    _as_json(tools, "'tools'")
    return tools


def holds_messages(value: Any) -> bool:
    """Whether a value is a list of messages, or a cell that spells one."""
    first = decoded(value[0]) if isinstance(value := decoded(value), list) and value else None
    return isinstance(first, dict) and any(map(Lookup(first).has, ("role", "from")))


def _listed(value: Any) -> list[Any]:
    value = decoded(value)
    return [] if is_empty(value) else list(map(decoded, value)) if isinstance(value, list) else [value]


def _function(item: Any, error: str) -> Fields:
    """OpenAI wraps a tool or a call in {"function": ...}, and others do not."""
    function = decoded(item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(error)
    return function


def _call(call: Any, where: str) -> Fields:
    function = _function(call, f'a tool call in {where} should be like {{"name": "add", "arguments": {{"a": 1}}}}.')
    arguments = decoded(function.get("arguments") or function.get("parameters") or function.get("args") or {})
    if not isinstance(arguments, dict):
        raise BadRecord(f"in {where}, the arguments of the call to {function['name'][:40]!r} are not a JSON object.")
    _as_json(plain := {"name": function["name"], "arguments": arguments}, f"a tool call in {where}")
    return {"id": str(call.get("id") or "call"), "type": "function", "function": plain}


def _result(content: Any, where: str) -> Any:
    if isinstance(content, str):  # Hermes's data has the tags already, which must not be doubled.
        is_wrapped = content.startswith(BEFORE_RESULT) and content.rstrip().endswith(AFTER_RESULT)
        return content.rstrip()[len(BEFORE_RESULT) : -len(AFTER_RESULT)] if is_wrapped else content
    has_parts = isinstance(content, list) and any(isinstance(x, dict) and x.get("type") in _TEXT_PARTS for x in content)
    return content if content is None or has_parts else _as_json(content, f"{where}.content")


def _text(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return checked_text(content, name)
    if not all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content):
        raise BadRecord(f"{name} has a part that is not text. Remove it.")
    return "\n".join(checked_text(part.get("text"), f"a part of {name}") for part in content)


def _as_json(value: Any, name: str) -> str:
    try:
        return checked_text(json.dumps(value, ensure_ascii=False), name)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRecord(f"{name} is not plain JSON ({error}).") from None
