"""Reads what a chat request allows its reply to be: `response_format`, `structured_outputs` and `tools`."""

from __future__ import annotations

from mtnlg.errors import suggestion
from mtnlg.text.template_traits import NO_PARAMETERS
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.chat.reply_grammar import Constraints, Content, Function
from mtnlg_serve.frontend.openai.chat_request import AllowedTools, ChatRequest, NamedTool, ResponseFormat
from mtnlg_serve.frontend.openai.structured_outputs import refuse_other_endings, structured_content


def read_constraints(params: ChatRequest) -> Constraints | None:
    functions, choice = _allowed_functions(params), params.tool_choice
    content = structured_content(params, _content(params.response_format))
    if not functions and not content:
        is_free = not params.tools or params.ignore_eos or params.stop_token_ids
        return None if is_free else Constraints(calls_forbidden=True)
    if functions and content and content.schema is None:
        raise bad_field(content.field, "a regex or a choice could not be told from a call. Set tool_choice to none.")
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
    constraints = Constraints(
        content,
        functions,
        call_required=mode not in (None, "auto", "none"),
        one_call=params.parallel_tool_calls is False or isinstance(choice, NamedTool),
    )
    refuse_other_endings(params, constraints.field)
    return constraints


def _allowed_functions(params: ChatRequest) -> tuple[Function, ...]:
    given, choice = [tool.function for tool in params.tools or ()], params.tool_choice
    functions = {each.name: Function(each.name, each.parameters or NO_PARAMETERS, bool(each.strict)) for each in given}
    if len(functions) < len(given):
        raise bad_field("tools", "two have the same name. Give each its own.")
    if not functions and choice not in (None, "none", "auto"):
        raise bad_field("tool_choice", "it asks for a call, and there are no tools. Give some.")
    for function in functions.values():
        if function.parameters.get("type", "object") != "object":
            raise bad_field("tools", f"the parameters of {function.name!r} must have the type 'object'.")
    if not isinstance(choice, NamedTool | AllowedTools):
        return () if choice == "none" else tuple(functions.values())
    names = [tool.function.name for tool in ([choice] if isinstance(choice, NamedTool) else choice.allowed_tools.tools)]
    if unknown := next((name for name in names if name not in functions), None):
        raise bad_field("tool_choice", f"there is no tool {unknown!r}. {suggestion(unknown, functions)}")
    return tuple(functions[name] for name in dict.fromkeys(names))


def _content(given: ResponseFormat | None) -> Content | None:
    if given is None:
        return None
    if (given.type == "json_schema") != (given.json_schema is not None):
        raise bad_field("response_format", "give json_schema if, and only if, that is its type.")
    if given.json_schema:
        return Content("response_format", given.json_schema.schema_, bool(given.json_schema.strict))
    return None if given.type == "text" else Content("response_format", {"type": "object"})
