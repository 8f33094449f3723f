"""Reads vLLM's `structured_outputs` and `guided_*`, which completions and chat share."""

from __future__ import annotations

import json

from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.chat.lark import unanchored
from mtnlg_serve.frontend.chat.reply_grammar import Constraints, Content, reply_grammar
from mtnlg_serve.frontend.openai.schemas import Json, OpenAIRequest


def completion_grammar(params: OpenAIRequest) -> str | None:
    """A grammar that has been checked, which may take a process: do not call it on the event loop."""
    if (content := structured_content(params)) is None:
        return None
    refuse_other_endings(params, content.field)
    return reply_grammar(Constraints(content)).lark


def structured_content(params: OpenAIRequest, response_format: Content | None = None) -> Content | None:
    found = [response_format] if response_format else []
    if given := params.structured_outputs:
        field = "structured_outputs"
        found += _contents((field, given.regex), (field, given.choice), (field, given.json_))
        found += [Content(field, {"type": "object"})] if given.json_object else []
    found += _contents(
        ("guided_regex", params.guided_regex),
        ("guided_choice", params.guided_choice),
        ("guided_json", params.guided_json),
    )
    if len(found) > 1:
        raise bad_field(found[1].field, f"{found[0].field} says what the reply is already. Give one format.")
    return next(iter(found), None)


def refuse_other_endings(params: OpenAIRequest, field: str) -> None:
    for option in ("ignore_eos", "stop_token_ids"):
        if getattr(params, option):
            raise bad_field(option, f"with {field}, the grammar decides where a reply ends. Leave it out.")


def _contents(
    regex: tuple[str, str | None], choice: tuple[str, list[str] | None], schema: tuple[str, Json | str | None]
) -> list[Content]:
    found = [] if regex[1] is None else [Content(regex[0], regex=unanchored(regex[1]))]
    found += [] if choice[1] is None else [Content(choice[0], choices=choice[1])]
    return found + ([] if schema[1] is None else [Content(schema[0], _schema(schema[0], schema[1]))])


def _schema(field: str, given: Json | str) -> Json:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise bad_field(field, "it is not a JSON schema. Give an object, or the text of one.")
    return schema
