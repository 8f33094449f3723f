"""Converts OpenAI's messages and tools to a chat template's inputs."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from mtnlg.text.tool_calls import with_system_prompt, with_tools
from mtnlg_serve.errors import BadRequest, bad_field
from mtnlg_serve.frontend.openai.chat_schemas import ChatRequest, Message
from mtnlg_serve.frontend.openai.schemas import Json

if TYPE_CHECKING:
    from mtnlg.text.chat_template import ChatTemplate


def template_inputs(params: ChatRequest, template: ChatTemplate) -> tuple[list[Json], list[Json] | None]:
    """The template's messages and tools. If the template has no tool support, they are written into the messages."""
    messages = [_message(message, index) for index, message in enumerate(params.messages)]
    tools = [tool.model_dump(exclude_none=True) for tool in params.tools or ()]
    if params.response_format and (schema := params.response_format.json_schema) and schema.description:
        messages = with_system_prompt(messages, f"Reply in JSON: {schema.description}")
    try:
        return with_tools(template, messages, tools, may_call=params.tool_choice != "none")
    except (TypeError, ValueError) as error:
        raise bad_field("tools", f"they are not plain JSON ({error}).") from None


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
    plain = message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    plain["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in message.tool_calls or ():
        try:
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments or "{}")}
        except (ValueError, RecursionError):
            raise error(f"the arguments of its call to {call.function.name!r} are not JSON") from None
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain
