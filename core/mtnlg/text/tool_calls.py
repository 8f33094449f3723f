"""How tools, their calls and their results are written in a chat, for serving and for training alike."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mtnlg.errors import MtnlgError

if TYPE_CHECKING:
    from mtnlg.text.chat_template import ChatTemplate

Json = dict[str, Any]

# The format of Hermes and Qwen. The grammar allows no raw newline in the arguments, so `CLOSING` cannot occur in them.
TAG = "<tool_call>"
BEFORE_NAME = '\n{"name": "'
AFTER_NAME = '", "arguments": '
CLOSING = "}\n</tool_call>"
BEFORE_RESULT, AFTER_RESULT = "<tool_response>\n", "\n</tool_response>"

_TOOLS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
{form}
Its result then comes in <tool_response> tags. If no function is needed, just answer."""
_QUESTION = {"role": "user", "content": "Ready?"}


def format_tool_call(name: str, arguments: str) -> str:
    return f"{TAG}{BEFORE_NAME}{name}{AFTER_NAME}{arguments}{CLOSING}"


def with_tools(
    template: ChatTemplate, messages: list[Json], tools: list[Json], may_call: bool = True
) -> tuple[list[Json], list[Json] | None]:
    """The template's messages and tools. Unless it writes them in this format itself, they go into the messages."""
    if not tools and not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return messages, None
    if _writes_tools(template):
        return messages, tools or None
    messages = _without_tool_fields(messages)
    if not (tools and may_call):
        return messages, None
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instruction = _TOOLS.format(tools=listed, form=format_tool_call("NAME", "{...}"))
    first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None or _writes_system_prompt(template):
        return with_system_prompt(messages, instruction), None
    messages[first] = {**messages[first], "content": f"{instruction}\n\n{messages[first]['content']}"}
    return messages, None


def with_system_prompt(messages: list[Json], instruction: str) -> list[Json]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]


@lru_cache(maxsize=4)
def _writes_tools(template: ChatTemplate) -> bool:
    """Many templates mention the tag, yet drop the tools or the calls, or put no JSON inside it."""
    tool = {"name": "f", "description": "Probes it", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "call_1234", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    messages: list[Json] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    text = "".join(_rendered(template, messages, [{"type": "function", "function": tool}]).split())
    return "Probesit" in text and TAG + '{"name":"f","arguments":{"a":1}}' in text


@lru_cache(maxsize=4)
def _writes_system_prompt(template: ChatTemplate) -> bool:
    return "Probes it" in _rendered(template, [{"role": "system", "content": "Probes it"}, _QUESTION])


def _rendered(template: ChatTemplate, messages: list[Json], tools: list[Json] | None = None) -> str:
    try:
        return template.render(messages, tools)
    except MtnlgError:
        return ""


def _without_tool_fields(messages: list[Json]) -> list[Json]:
    converted: list[Json] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"{BEFORE_RESULT}{message['content']}{AFTER_RESULT}"
            if index and messages[index - 1]["role"] == "tool":  # Many templates insist that the roles alternate.
                result = f"{converted.pop()['content']}\n{result}"
            message = {"role": "user", "content": result}
        elif "tool_calls" in message:
            functions = (call["function"] for call in message["tool_calls"])
            calls = (format_tool_call(x["name"], json.dumps(x["arguments"], ensure_ascii=False)) for x in functions)
            rest = {key: value for key, value in message.items() if key not in ("tool_calls", "name")}
            message = rest | {"content": message["content"] + "\n".join(calls)}
        converted.append(message)
    return converted
