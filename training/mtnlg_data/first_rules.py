"""Version 1 of the reading rules, which runs that began under them resume with. They must never change.

They know text and JSON Lines only, so a table is text. `text` wins over `messages`, and other keys are dropped.
`ChatFormat` has the rest: special tokens are spelled out, and the template may cut reasoning.
"""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from mtnlg_data.records.fields import BadRecord, Fields, checked_text, value_under
from mtnlg_data.records.files import JSON_SUFFIXES, open_text, plain_name
from mtnlg_data.records.json_files import trimmed
from mtnlg_data.records.messages import Conversation, ExampleKeys

_LONGEST_SNIFFED_LINE = 1 << 22
_SNIFFED_LINES = 20
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_REPLY_KEYS = ("reply", "completion", "response")


def is_json_lines(path: Path, text_key: str) -> bool:
    return plain_name(path).endswith(JSON_SUFFIXES) or text_key in _first_record(path)


def example_keys(path: Path, text_key: str, named: ExampleKeys) -> ExampleKeys | None:
    """None for a file of documents."""
    if named.messages:
        return named
    record = _first_record(path)
    reply = named.reply or next((key for key in _REPLY_KEYS if key in record), _REPLY_KEYS[0])
    pair = ExampleKeys(None, named.prompt or "prompt", reply)
    if any(named):
        return pair
    if text_key != "text" or text_key in record:
        return None
    return ExampleKeys("messages") if "messages" in record else pair if "prompt" in record else None


def conversation(record: Fields, keys: ExampleKeys) -> Conversation:
    # Each key, the role of a plain string under it, and whether its assistant messages are trained on.
    parts = (
        [(keys.messages, "", True)]
        if keys.messages
        else [(keys.prompt, "user", False), (keys.reply, "assistant", True)]
    )
    if record.get("system") and "system" not in keys:
        parts.insert(0, ("system", "system", False))
    messages: list[Fields] = []
    replies = []
    for key, role, learned in parts:
        assert key
        given = value_under(key, record, "")
        if not isinstance(given, list):
            inputs = [name for name in ("input", "context") if record.get(name) and name not in keys]
            names = [key, *inputs] if key == "instruction" and role == "user" else [key]
            given = [{"role": role, "content": "\n\n".join(checked_text(record[n], f"'{n}'") for n in names)}]
        for item in given:
            message = _message(item)
            if learned and message["role"] == "assistant" and item.get("weight") != 0 and messages:
                replies.append(len(messages))
            messages.append(message)
    if not replies or record.get("tools") or record.get("functions"):
        raise _unreadable()
    return Conversation(messages, replies, [])


def _message(item: Any) -> Fields:
    try:
        role, content = _ROLES[item["role"].strip().lower()], item["content"]
        if isinstance(content, list):
            content = "\n".join(part["text"] for part in content)
    except (LookupError, TypeError, AttributeError):
        raise _unreadable() from None
    if item.get("tool_calls") or item.get("function_call"):
        raise _unreadable()
    name = {} if item.get("name") is None else {"name": checked_text(item["name"], "a name")}
    return {"role": role, "content": checked_text(content, "a content"), **name}


def _unreadable() -> BadRecord:
    return BadRecord("the release that began this run took only plain chats, and this is none. Start a new run.")


def _first_record(path: Path) -> Fields:
    with open_text(path) as file:
        lines = filter(None, map(trimmed, iter(lambda: file.readline(_LONGEST_SNIFFED_LINE), "")))
        for line in islice(lines, _SNIFFED_LINES if plain_name(path).endswith(JSON_SUFFIXES) else 1):
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line, strict=False), dict):
                    return record
    return {}
