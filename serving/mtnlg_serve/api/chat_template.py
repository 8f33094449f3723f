"""Renders a model's chat template as transformers does, in a sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mtnlg_serve.api.chat_tools import TAG
from mtnlg_serve.errors import BadRequest


class _Generation(Extension):
    """Templates mark the assistant's words with this tag, for training. Here it only keeps its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    def __init__(self, settings: Mapping[str, Any], field: str) -> None:
        """`settings` is the tokenizer's: `chat_template`, and the special tokens by role."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        environment.globals |= {role: token for role, token in settings.items() if role.endswith("_token")}
        given = settings["chat_template"]
        try:
            sources = {"default": given} if isinstance(given, str) else {x["name"]: x["template"] for x in given}
            for_tools = sources.get("tool_use", sources["default"])
            self._plain, self._for_tools = map(environment.from_string, (sources["default"], for_tools))
        except (TemplateError, KeyError, TypeError) as error:
            message = f"{field}: the model's chat template is not valid ({error!r}). Correct it in the model's folder."
            raise BadRequest(message, field) from None
        self.knows_tools = TAG in for_tools and "tools" in for_tools  # In the one form that replies are held to.

    def render(self, messages: list[Any], tools: list[Any] | None, field: str) -> str:
        template = self._for_tools if tools else self._plain
        try:
            return template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise BadRequest(f"{field}: the model's chat template refuses them ({str(error)[:300]}).", field) from None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
