"""A request of the Messages API, and the chat request that it stands for."""

from __future__ import annotations

import json
from bisect import bisect
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.fixed_fields import refuse_fields
from mtnlg_serve.frontend.input_processor import read_fields
from mtnlg_serve.frontend.openai.chat_request import ToolName
from mtnlg_serve.frontend.openai.schemas import Json, RequestModel
from mtnlg_serve.frontend.translated_request import (
    BOUNDED,
    FEW,
    ByType,
    Conversation,
    TranslatedRequest,
    function_tool,
    or_text,
)

CHAT_FIELDS = {
    "messages": "messages",
    "continue_final_message": "messages",
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
    "tools": "tools",
}

_STATELESS = "this server keeps no state. Leave it out, and send the whole conversation in `messages`."
_REFUSED = {
    "thread": _STATELESS,
    "resumption": _STATELESS,
    "container": "this server runs no code. Leave it out.",
    "mcp_servers": "this server calls no tools itself. Connect to them in the client, and list them in `tools`.",
    "compaction": "this server does not compact a conversation. Leave it out, and shorten `messages`.",
    "fallbacks": "this server has one model. Leave it out.",
}
_ONLY_TEXT = "this server reads only text. Give a block of type text"
_ONLY_BLOCKS = f"{_ONLY_TEXT}, thinking, redacted_thinking, tool_use or tool_result"
_ONLY_CUSTOM = "this server has no built-in tools. Give an object with a name and an input_schema, and no type"
_BUDGET_STEPS = (2048, 8192)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_Request = TypeVar("_Request", bound="CountTokensRequest")
_HELLO: list[Any] = [{"role": "user", "content": "Hi"}]


class _Cacheable(RequestModel):
    cache_control: Json | None = Field(None, description="The prefix cache needs no marks.")


class TextParam(_Cacheable):
    type: Literal["text"]
    text: str
    citations: Any = None
    parsed_output: Any = None  # The anthropic package adds it to what it has parsed.


_Text = Annotated[TextParam, ByType(_ONLY_TEXT)]
_Texts = Annotated[list[_Text], BOUNDED, or_text(_Text, "text", type="text")]


class ThinkingParam(_Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = Field(None, description="It is not checked.")


class RedactedThinkingParam(_Cacheable):
    type: Literal["redacted_thinking"]
    data: str = Field(description="Another server's, so it is not read.")


class ToolUseParam(_Cacheable):
    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: Json
    caller: Any = None


class ToolReferenceParam(_Cacheable):
    """What a client's own search for tools has found."""

    type: Literal["tool_reference"]
    tool_name: ToolName

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can be called."


_Result = Annotated[TextParam | ToolReferenceParam, ByType(f"{_ONLY_TEXT} or tool_reference")]


class ToolResultParam(_Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Result], BOUNDED, or_text(_Result, "text", type="text")] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None


_Block = Annotated[
    TextParam | ThinkingParam | RedactedThinkingParam | ToolUseParam | ToolResultParam, ByType(_ONLY_BLOCKS)
]


class MessageParam(_Cacheable):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BOUNDED, or_text(_Block, "text", type="text")]


class ToolParam(_Cacheable):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: Annotated[list[Json], FEW] | None = None
    strict: bool | None = None
    defer_loading: bool | None = Field(None, description="Every tool is in the prompt.")
    eager_input_streaming: bool | None = None
    allowed_callers: Any = None


class ToolChoiceParam(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(RequestModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, description="A target: it sets the effort, and stops nothing.")
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(TranslatedRequest, json_schema_extra={"examples": [{"messages": _HELLO}]}):
    messages: Annotated[list[MessageParam], BOUNDED, Field(min_length=1)]
    system: _Texts | None = None
    tools: Annotated[list[Annotated[ToolParam, ByType(_ONLY_CUSTOM, "custom")]], FEW] | None = None
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The earlier name of `output_config.format`.")
    context_management: Json | None = Field(None, description="Its edits may only keep all thinking.")
    # These cannot change the reply.
    cache_control: Json | None = None
    metadata: Json | None = None
    diagnostics: Json | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None


class MessagesRequest(CountTokensRequest, json_schema_extra={"examples": [{"messages": _HELLO, "max_tokens": 16}]}):
    max_tokens: int | None = Field(None, ge=0, description="The reply also ends when the context is full.")
    stop_sequences: Annotated[list[str], FEW] | None = None


def read_request(schema: type[_Request], body: Json) -> _Request:
    return read_fields(schema, refuse_fields(body, _REFUSED))


def chat_body(params: CountTokensRequest) -> Json:
    _refuse_context_edits(params.context_management or {})
    output = params.output_config or OutputConfig()
    body: Json = params.chat_fields() | {
        "messages": _messages(params),
        "tools": list(map(_tool, params.tools)) if params.tools else None,
        **_tool_choice(params.tool_choice),
        **_thinking(params.thinking, output.effort),
    }
    if given := output.format or params.output_format:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": given.schema_, "strict": True}}
    last = body["messages"][-1]
    if last["role"] == "assistant" and "tool_calls" not in last:
        if last["content"]:
            body["continue_final_message"] = True
        else:
            body["messages"].pop()
    return body


def _refuse_context_edits(management: Json) -> None:
    edits = management.get("edits") or []
    if not (isinstance(edits, list) and all(isinstance(edit, dict) and edit.get("keep") == "all" for edit in edits)):
        raise bad_field("context_management", "this server edits no context. Leave it out, and shorten `messages`.")


def _messages(params: CountTokensRequest) -> list[Json]:
    conversation = Conversation(joined_roles={"system", "user", "assistant"})
    if any(system := [block.text for block in params.system or ()]):
        conversation.add_text("system", system)
    for number, message in enumerate(params.messages):
        if not message.content:
            conversation.add_text(message.role, [])
        for index, block in enumerate(message.content):
            role = {"text": message.role, "tool_result": "user"}.get(block.type, "assistant")
            if role != message.role:
                raise bad_field(f"messages.{number}.content.{index}", f"only the {role} has {block.type} blocks.")
            _add_block(conversation, role, block)
    if not (messages := conversation.messages()):
        raise bad_field("messages", "they hold nothing that this server can read. Give some text.")
    return messages


def _add_block(conversation: Conversation, role: str, block: _Block) -> None:
    if isinstance(block, TextParam):
        conversation.add_text(role, [block.text])
    elif isinstance(block, ThinkingParam):
        conversation.add_thinking([block.thinking])
    elif isinstance(block, ToolUseParam):
        conversation.add_call(block.id, block.name, block.input)
    elif isinstance(block, ToolResultParam):
        failure = ["The tool failed."] if block.is_error or block.status == "failed" else []
        conversation.add_result(block.tool_use_id, failure + [part.text for part in block.content or ()])


def _tool(tool: ToolParam) -> Json:
    examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()]
    description = "\n".join(filter(None, [tool.description, *examples]))
    return function_tool(tool.name, description or None, tool.input_schema, tool.strict)


def _tool_choice(choice: ToolChoiceParam | None) -> Json:
    if choice is None:
        return {}
    if (choice.type == "tool") != (choice.name is not None):
        raise bad_field("tool_choice", "give name if, and only if, its type is 'tool'.")
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tool_choice": _CHOICES.get(choice.type, named),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _thinking(thinking: ThinkingConfig | None, effort: str | None) -> Json:
    """Programs that do not ask for thinking expect the answer in the first block."""
    if thinking is None or thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    budget = thinking.budget_tokens
    by_budget = "medium" if budget is None else ("low", "medium", "high")[bisect(_BUDGET_STEPS, budget)]
    return {"reasoning_effort": effort or by_budget}
