"""Converts OpenAI's messages and tools to a chat template's inputs."""

from __future__ import annotations

import json

from mtnlg_serve.errors import BadRequest, bad_field
from mtnlg_serve.frontend.openai.chat_schemas import ChatRequest, Message
from mtnlg_serve.frontend.openai.schemas import Json
from mtnlg_serve.frontend.tool_parser import TAG, format_tool_call

_TOOLS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
{form}
Its result then comes in <tool_response> tags. If no function is needed, just answer."""


def template_inputs(params: ChatRequest, template_source: str) -> tuple[list[Json], list[Json] | None]:
    """The template's messages and tools. If the template has no tool support, they are written into the messages."""
    messages = [_message(message, index) for index, message in enumerate(params.messages)]
    tools = [tool.model_dump(exclude_none=True) for tool in params.tools or ()]
    if params.response_format and (schema := params.response_format.json_schema) and schema.description:
        messages = _with_system_prompt(messages, f"Reply in JSON: {schema.description}")
    if TAG in template_source and "tools" in template_source:  # It uses the format that the grammar enforces.
        return messages, tools or None
    messages = _without_tool_fields(messages)
    if tools and params.tool_choice != "none":
        try:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        except (TypeError, ValueError) as error:
            raise bad_field("tools", f"they are not plain JSON ({error}).") from None
        messages = _with_system_prompt(messages, _TOOLS.format(tools=listed, form=format_tool_call("NAME", "{...}")))
    return messages, None


def _message(message: Message, index: int) -> Json:
    def error(reason: str) -> BadRequest:
        return BadRequest(f"messages.{index}: {reason}.", "messages")

    if message.content is None and not message.tool_calls:
        raise error("it needs content")
    if message.tool_calls and message.role != "assistant":
        raise error("only the assistant has tool_calls")
    if (message.role == "tool") != (message.tool_call_id is not None):
        raise error("give tool_call_id if, and only if, the role is 'tool'")
    content = message.content or ""
    plain = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    plain["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in message.tool_calls or ():
        try:
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments or "{}")}
        except (ValueError, RecursionError):
            raise error(f"the arguments of its call to {call.function.name!r} are not JSON") from None
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain


def _without_tool_fields(messages: list[Json]) -> list[Json]:
    converted: list[Json] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if index and messages[index - 1]["role"] == "tool":  # Many templates insist that the roles alternate.
                result = f"{converted.pop()['content']}\n{result}"
            message = {"role": "user", "content": result}
        elif "tool_calls" in message:
            functions = (call["function"] for call in message["tool_calls"])
            calls = (format_tool_call(x["name"], json.dumps(x["arguments"], ensure_ascii=False)) for x in functions)
            message = {"role": "assistant", "content": message["content"] + "\n".join(calls)}
        converted.append(message)
    return converted


def _with_system_prompt(messages: list[Json], instruction: str) -> list[Json]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]
