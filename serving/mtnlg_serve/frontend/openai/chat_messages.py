"""Converts OpenAI's messages, tools and template options to a chat template's inputs."""

from __future__ import annotations

import contextlib
import json
from typing import TYPE_CHECKING

from pydantic_core import from_json

from mtnlg.text.template_traits import traits_of
from mtnlg.text.tool_calls import with_system_prompt
from mtnlg_serve.errors import BadRequest, bad_field
from mtnlg_serve.frontend.openai.chat_request import ChatRequest, Message, PastFunctionCall
from mtnlg_serve.frontend.openai.schemas import Json

if TYPE_CHECKING:
    from mtnlg.text.chat_template import ChatTemplate

_MAX_VALUES = 300_000  # Parsing them holds the interpreter's lock, and each takes far more memory than its text.
_ROLES = {"developer": "system", "function": "tool"}


def plain_messages(params: ChatRequest) -> list[Json]:
    calls = (
        call for each in params.messages for call in (each.function_call, *(x.function for x in each.tool_calls or ()))
    )
    texts = [call.arguments for call in calls if call and isinstance(call.arguments, str)]
    if sum(text.count(mark) for text in texts for mark in ",[{") > _MAX_VALUES:
        raise bad_field("messages", f"their calls' arguments have more than {_MAX_VALUES:,} values. Send fewer.")
    messages = [_message(message, index) for index, message in enumerate(params.messages)]
    if params.response_format and (schema := params.response_format.json_schema) and schema.description:
        messages = with_system_prompt(messages, f"Reply in JSON: {schema.description}")
    return messages


def plain_tools(params: ChatRequest) -> list[Json]:
    tools = [
        {"type": "function", "function": {k: v for k, v in tool.function if v is not None}}
        for tool in params.tools or ()
    ]
    _require_json(tools, "tools")
    return tools


def template_options(params: ChatRequest, template: ChatTemplate) -> Json:
    variables = params.chat_template_kwargs or {}
    _require_json(variables, "chat_template_kwargs")
    if name := next(filter(template.reserved, variables), None):
        raise bad_field("chat_template_kwargs", f"the server gives the template its {name[:100]!r}. Leave it out.")
    if effort := params.reasoning_effort:
        level = traits_of(template).nearest_effort(effort)
        variables = {"reasoning_effort": level, "enable_thinking": effort != "none"} | variables
    if params.continue_final_message and params.add_generation_prompt:
        raise bad_field("continue_final_message", "add_generation_prompt starts a new message. Give one of the two.")
    if params.continue_final_message and (params.messages[-1].tool_calls or params.messages[-1].function_call):
        raise bad_field("continue_final_message", "the final message has tool calls. Send their results instead.")
    return {
        "chat_template_kwargs": variables,
        "continue_final_message": bool(params.continue_final_message),
        "add_generation_prompt": params.add_generation_prompt is not False,
    }


def _require_json(value: object, field: str) -> None:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_field(field, f"they are not plain JSON ({error}).") from None


def _message(message: Message, index: int) -> Json:
    def error(reason: str) -> BadRequest:
        return BadRequest(f"messages.{index}: {reason}.", "messages")

    calls = [(call.id, call.function) for call in message.tool_calls or ()]
    if not calls and message.function_call:
        calls = [(f"call_{index}", message.function_call)]
    if message.content is None and message.role not in ("assistant", "tool", "function"):
        raise error("it needs content")
    if calls and message.role != "assistant":
        raise error("only the assistant has tool_calls")
    if (message.role == "tool") != (message.tool_call_id is not None):
        raise error("give tool_call_id if, and only if, the role is 'tool'")
    content, thoughts = message.content, []
    if isinstance(content, list):
        if any(part.text is None and part.type.endswith("text") for part in content):
            raise error("a text part needs text")
        thoughts = [
            part.thinking or part.reasoning or part.text for part in content if part.type in ("thinking", "reasoning")
        ]
        texts = (
            part.refusal if part.type == "refusal" else part.text
            for part in content
            if part.type.endswith(("text", "refusal"))
        )
        content = "\n".join(text or "" for text in texts)
    plain: Json = {"role": _ROLES.get(message.role, message.role), "content": content or message.refusal or ""}
    plain |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key)) is not None}
    synonym = message.reasoning if isinstance(message.reasoning, str) else None
    if reasoning := message.reasoning_content or synonym or "\n".join(filter(None, thoughts)):
        plain["reasoning_content"] = reasoning
    if calls:
        plain["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
            for call_id, call in calls
        ]
    return plain


def _arguments(call: PastFunctionCall) -> Json:
    """Templates need an object. Of arguments that `max_tokens` or a stop string cut, it has what was written."""
    if isinstance(call.arguments, dict):
        _require_json(call.arguments, "messages")
        return call.arguments
    with contextlib.suppress(ValueError):
        if isinstance(
            parsed := from_json(call.arguments.encode(errors="replace"), allow_partial="trailing-strings"), dict
        ):
            return parsed
    return {}
