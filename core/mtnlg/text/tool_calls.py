"""How tools, their calls and their results are written in a chat, for serving and for training alike."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from itertools import takewhile

from mtnlg.text.reply_forms import HERMES
from mtnlg.text.template_traits import NO_PARAMETERS, Json, TemplateTraits

BEFORE_RESULT, AFTER_RESULT = "<tool_response>\n", "\n</tool_response>"

_TOOLS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
{form}
Its result then comes in <tool_response> tags. If no function is needed, just answer."""


def with_tools(
    traits: TemplateTraits, messages: list[Json], tools: list[Json], may_call: bool
) -> tuple[list[Json], list[Json] | None]:
    """The template's messages and tools. Unless it writes them in a known form itself, they go into the messages."""
    if not tools and not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return messages, None
    if not (traits.lists(tools) if tools else traits.writes_calls_without_tools):
        messages = list(_as_text(messages))
        if tools and may_call:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            form = f"{HERMES.before_name}NAME{HERMES.after_name}{{...}}{HERMES.closing}"
            messages = with_system_prompt(messages, _TOOLS.format(tools=listed, form=form))
        return messages, None
    messages = [message for _, message in in_turns(traits, messages)]
    if length := traits.call_form.id_length:
        messages = list(_with_short_ids(messages, length))
    if not traits.takes_bare_tools:
        tools = [
            tool | {"function": {"description": "", "parameters": NO_PARAMETERS} | tool["function"]} for tool in tools
        ]
    return messages, tools or None


def with_system_prompt(messages: list[Json], instruction: str) -> list[Json]:
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]


def in_turns(traits: TemplateTraits, messages: list[Json]) -> Iterator[tuple[int, Json]]:
    """For a template that takes one call a turn, each call and then its result. With each message's former index."""
    index = 0
    while index < len(messages):
        message, calls = messages[index], messages[index].get("tool_calls", ())
        if len(calls) < 2 or traits.call_form.separator is not None:
            yield index, message
            index += 1
            continue
        results = list(takewhile(lambda later: messages[later]["role"] == "tool", range(index + 1, len(messages))))
        places = {call["id"]: place for place, call in enumerate(calls)}
        if len(places) == len(calls):
            results.sort(key=lambda result: places.get(messages[result].get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            yield index, ({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [call]}
            yield from ((result, messages[result]) for result in results[place : place + 1])
        yield from ((result, messages[result]) for result in results[len(calls) :])
        index += 1 + len(results)


def _with_short_ids(messages: list[Json], length: int) -> Iterator[Json]:
    """Other servers' ids are longer, and training data often has none."""

    def short(given: str) -> str:
        return (
            given
            if len(given) == length and given.isalnum()
            else hashlib.sha256(ascii(given).encode()).hexdigest()[:length]
        )

    unanswered: deque[str] = deque()
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
            unanswered = deque(call["id"] for call in message["tool_calls"])
        elif message["role"] == "tool":
            next_in_order = unanswered.popleft() if unanswered else ""
            message = message | {"tool_call_id": short(message.get("tool_call_id", next_in_order))}
        yield message


def _as_text(messages: list[Json]) -> Iterator[Json]:
    results: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(f"{BEFORE_RESULT}{message['content']}{AFTER_RESULT}")
            continue
        if results:
            yield {"role": "user", "content": "\n".join(results)}
            results = []
        if "tool_calls" in message:
            rest = {key: value for key, value in message.items() if key not in ("tool_calls", "name")}
            gap = "\n" if message["content"][-1:].strip() else ""
            message = rest | {"content": message["content"] + gap + HERMES.write(message["tool_calls"])}
        yield message
    if results:
        yield {"role": "user", "content": "\n".join(results)}
