"""From OpenAI's messages to those that a chat template takes."""

from __future__ import annotations

import json

from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.openai.chat_schemas import ChatRequest, Message
from mtnlg_serve.frontend.openai.completions import Json
from mtnlg_serve.frontend.tool_parser import spell_call

_TOOLS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
{form}
Its result then comes in <tool_response> tags. If no function is needed, just answer."""


def history(asked: ChatRequest, knows_tools: bool) -> tuple[list[Json], list[Json] | None]:
    """The template's messages and tools. For a template that knows no tools, they are written into the messages."""
    messages = [_message(message, place) for place, message in enumerate(asked.messages)]
    tools = [tool.model_dump(exclude_none=True) for tool in asked.tools or ()]
    if (wanted := asked.response_format) and wanted.json_schema and wanted.json_schema.description:
        messages = _instructed(messages, f"Reply in JSON: {wanted.json_schema.description}")
    if knows_tools:
        return messages, tools or None
    messages = _without_tool_fields(messages)
    if tools and asked.tool_choice != "none":
        try:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        except (TypeError, ValueError) as error:
            raise BadRequest(f"tools: they are not plain JSON ({error}).", "tools") from None
        messages = _instructed(messages, _TOOLS.format(tools=listed, form=spell_call("NAME", "{...}")))
    return messages, None


def _message(message: Message, place: int) -> Json:
    def mistake(problem: str) -> BadRequest:
        return BadRequest(f"messages.{place}: {problem}.", "messages")

    if message.content is None and not message.tool_calls:
        raise mistake("it needs content")
    if message.tool_calls and message.role != "assistant":
        raise mistake("only the assistant has tool_calls")
    if (message.role == "tool") != (message.tool_call_id is not None):
        raise mistake("give tool_call_id if, and only if, the role is 'tool'")
    content = message.content or ""
    plain = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    plain["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in message.tool_calls or ():
        try:
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments or "{}")}
        except (ValueError, RecursionError):
            raise mistake(f"the arguments of its call to {call.function.name!r} are not JSON") from None
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain


def _without_tool_fields(messages: list[Json]) -> list[Json]:
    written: list[Json] = []
    for place, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if place and messages[place - 1]["role"] == "tool":  # Many templates insist that the roles alternate.
                result = f"{written.pop()['content']}\n{result}"
            message = {"role": "user", "content": result}
        elif "tool_calls" in message:
            functions = (call["function"] for call in message["tool_calls"])
            calls = (spell_call(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions)
            message = {"role": "assistant", "content": message["content"] + "\n".join(calls)}
        written.append(message)
    return written


def _instructed(messages: list[Json], instruction: str) -> list[Json]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]
