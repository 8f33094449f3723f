"""The grammar, in llguidance's dialect of Lark, that `response_format` and `tools` put on a reply."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from mtnlg.errors import suggestion
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.openai.chat_schemas import ChatRequest, Function, NamedTool
from mtnlg_serve.frontend.tool_parser import AFTER_NAME, BEFORE_NAME, CLOSING, TAG

# Models like to indent JSON, but free white space would let a weak one pad for ever.
_CONTENT_LAYOUT = {"whitespace_pattern": r"[ \t\n]{1,24}"}
_ARGUMENT_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 100_000
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ReplyGrammar(NamedTuple):
    lark: str
    field: str  # To blame if it does not compile.
    has_calls: bool
    text_before_calls: bool


def reply_grammar(asked: ChatRequest) -> ReplyGrammar | None:
    grammar = _build(asked)
    if grammar and len(grammar.lark) > _MOST_CHARACTERS:
        problem = f"its JSON has more than {_MOST_CHARACTERS:,} characters. Use fewer or smaller schemas."
        raise BadRequest(f"{grammar.field}: {problem}", grammar.field)
    return grammar


def _build(asked: ChatRequest) -> ReplyGrammar | None:
    functions, content = _callable(asked), _content(asked)
    if not functions and not content:
        return None
    field = "tools" if functions else "response_format"
    for option in ("ignore_eos", "stop_token_ids"):
        if getattr(asked, option):
            raise BadRequest(f"{option}: with {field}, the grammar decides where a reply ends. Leave it out.", option)
    if not functions:
        return ReplyGrammar(f"start: {content}", field, False, False)
    is_optional = asked.tool_choice in (None, "auto")
    is_single = asked.parallel_tool_calls is False or isinstance(asked.tool_choice, NamedTool)
    calls = "call" if is_single else f"call ({json.dumps(chr(10) + TAG)} call)*"
    rules = [f"start: {json.dumps(TAG)} {calls}"]
    if is_optional and content:
        rules = [f"{rules[0]} | {content}"]
    elif is_optional:
        rules = [f"start: TEXT | lead {calls}", f"lead[lazy]: TEXT {json.dumps(TAG)}", r"TEXT: /(.|\n)*/"]
    forms = (f"{json.dumps(BEFORE_NAME + each.name + AFTER_NAME)} {_arguments(each)}" for each in functions)
    rules.append(f"call: ({' | '.join(forms)}) {json.dumps(CLOSING)}")
    return ReplyGrammar("\n".join(rules), field, True, is_optional and not content)


def _callable(asked: ChatRequest) -> list[Function]:
    functions, choice = {tool.function.name: tool.function for tool in asked.tools or ()}, asked.tool_choice
    if len(functions) < len(asked.tools or ()):
        raise BadRequest("tools: two have the same name. Give each its own.", "tools")
    if not functions and choice not in (None, "none", "auto"):
        raise BadRequest("tool_choice: it asks for a call, and there are no tools. Give some.", "tool_choice")
    if not isinstance(choice, NamedTool):
        return [] if choice == "none" else list(functions.values())
    if (name := choice.function.name) not in functions:
        raise BadRequest(f"tool_choice: there is no tool {name!r}. {suggestion(name, functions)}", "tool_choice")
    return [functions[name]]


def _content(asked: ChatRequest) -> str | None:
    if (wanted := asked.response_format) is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise BadRequest("response_format: give json_schema if, and only if, that is its type.", "response_format")
    if wanted.type == "text":
        return None
    return _json(
        wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}, _CONTENT_LAYOUT, "response_format"
    )


def _arguments(function: Function) -> str:
    schema = function.parameters or _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise BadRequest(f"tools: the parameters of {function.name!r} must have the type 'object'.", "tools")
    return _json({"type": "object", **schema}, _ARGUMENT_LAYOUT, "tools")


def _json(schema: dict[str, Any], layout: dict[str, Any], field: str) -> str:
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': layout}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"{field}: the schema is not plain JSON ({error}).", field) from None
