"""The grammar, in llguidance's dialect of Lark, that constrains a reply to `response_format` and `tools`."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from mtnlg.errors import suggestion
from mtnlg.text.tool_calls import AFTER_NAME, BEFORE_NAME, CLOSING, TAG
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.openai.chat_schemas import ChatRequest, Function, NamedTool

# Models like to indent JSON, but free white space would let a weak one pad forever.
_CONTENT_LAYOUT = {"whitespace_pattern": r"[ \t\n]{1,24}"}
_ARGUMENT_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_CHARACTERS = 100_000
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ReplyGrammar(NamedTuple):
    lark: str
    field: str  # The request field that a compile error names.
    has_calls: bool
    text_before_calls: bool


def reply_grammar(params: ChatRequest) -> ReplyGrammar | None:
    grammar = _build(params)
    if grammar and len(grammar.lark) > _MAX_CHARACTERS:
        reason = f"its JSON has more than {_MAX_CHARACTERS:,} characters. Use fewer or smaller schemas."
        raise bad_field(grammar.field, reason)
    return grammar


def _build(params: ChatRequest) -> ReplyGrammar | None:
    functions, content = _allowed_functions(params), _content(params)
    if not functions and not content:
        return None
    field = "tools" if functions else "response_format"
    for option in ("ignore_eos", "stop_token_ids"):
        if getattr(params, option):
            raise bad_field(option, f"with {field}, the grammar decides where a reply ends. Leave it out.")
    if not functions:
        return ReplyGrammar(f"start: {content}", field, False, False)
    is_optional = params.tool_choice in (None, "auto")
    is_single = params.parallel_tool_calls is False or isinstance(params.tool_choice, NamedTool)
    calls = "call" if is_single else f"call ({json.dumps(chr(10) + TAG)} call)*"
    rules = [f"start: {json.dumps(TAG)} {calls}"]
    if is_optional and content:
        rules = [f"{rules[0]} | {content}"]
    elif is_optional:
        rules = [f"start: TEXT | lead {calls}", f"lead[lazy]: TEXT {json.dumps(TAG)}", r"TEXT: /(.|\n)*/"]
    forms = (f"{json.dumps(BEFORE_NAME + each.name + AFTER_NAME)} {_arguments(each)}" for each in functions)
    rules.append(f"call: ({' | '.join(forms)}) {json.dumps(CLOSING)}")
    return ReplyGrammar("\n".join(rules), field, True, is_optional and not content)


def _allowed_functions(params: ChatRequest) -> list[Function]:
    functions, choice = {tool.function.name: tool.function for tool in params.tools or ()}, params.tool_choice
    if len(functions) < len(params.tools or ()):
        raise bad_field("tools", "two have the same name. Give each its own.")
    if not functions and choice not in (None, "none", "auto"):
        raise bad_field("tool_choice", "it asks for a call, and there are no tools. Give some.")
    if not isinstance(choice, NamedTool):
        return [] if choice == "none" else list(functions.values())
    if (name := choice.function.name) not in functions:
        raise bad_field("tool_choice", f"there is no tool {name!r}. {suggestion(name, functions)}")
    return [functions[name]]


def _content(params: ChatRequest) -> str | None:
    if (response_format := params.response_format) is None:
        return None
    if (response_format.type == "json_schema") != (response_format.json_schema is not None):
        raise bad_field("response_format", "give json_schema if, and only if, that is its type.")
    if response_format.type == "text":
        return None
    schema = response_format.json_schema.schema_ if response_format.json_schema else {"type": "object"}
    return _json(schema, _CONTENT_LAYOUT, "response_format")


def _arguments(function: Function) -> str:
    schema = function.parameters or _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise bad_field("tools", f"the parameters of {function.name!r} must have the type 'object'.")
    return _json({"type": "object", **schema}, _ARGUMENT_LAYOUT, "tools")


def _json(schema: dict[str, Any], layout: dict[str, Any], field: str) -> str:
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': layout}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_field(field, f"the schema is not plain JSON ({error}).") from None
